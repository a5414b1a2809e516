// Makes elements of the events that the server's Markdown parser gives. HTML stays text, a link leads only to the web,
// and an image is only a link.

import { h } from "../lib/dom.js";
import { codeBlock } from "./code.js";
import { direction } from "./direction.js";

/** @import { Child } from "../lib/dom.js" */
/** Text, the start of an element with its one detail, or its end. @typedef {string | [string, string] | null} Event */
/** @typedef {{name: string, detail: string, children: Array<Tree | string>}} Tree */

/** Elements inside one another. Deeper ones give only their text. */
const MAX_DEPTH = 40;

const PLAIN = /** @type {const} */ (["p", "blockquote", "ul", "li", "em", "strong", "s", "hr"]);

/** Scripts that have no spaces go straight on after an address. */
const RUN_ON = String.raw`(?<=[a-zA-Z\d])[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{scx=Thai}]`;
/** A bare address ends at a space, at a bracket that it did not open, and at the punctuation of other scripts. */
const URL_PART = String.raw`(?:[!#-'*-;=?-_a-~]|(?!${RUN_ON})[^\0-\x7f\s\p{P}\p{S}])`;
const BRACKETED = String.raw`\(${URL_PART}{0,200}\)`;
const BARE_URL = new RegExp(
  String.raw`(https?://(?:${URL_PART}|${BRACKETED}){1,2000}(?<=[\p{L}\p{M}\p{N}_/=#)]))`,
  "u",
);

/** @type {(href: string, text: Child) => HTMLElement} */
const link = (href, text) =>
  /^https?:\/\//i.test(href)
    ? h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text)
    : h("span", { title: href }, text);

/** Splitting gives the addresses at the odd places. @param {string} text */
const withLinks = (text) => text.split(BARE_URL).map((part, index) => (index % 2 ? link(part, part) : part));

/** @param {Event[]} events of one block */
function treeOf(events) {
  /** @type {Tree[]} */
  const path = [{ name: "", detail: "", children: [] }];
  for (const event of events) {
    const parent = path[path.length - 1];
    if (event === null) path.pop();
    else if (typeof event === "string") parent.children.push(event);
    else if (path.length > MAX_DEPTH) path.push(parent);
    else {
      path.push({ name: event[0], detail: event[1], children: [] });
      parent.children.push(path[path.length - 1]);
    }
  }
  return /** @type {Tree} */ (path[0].children[0]);
}

/** @type {(node: Tree | string) => string} */
const textOf = (node) => (typeof node === "string" ? node : node.children.map(textOf).join(""));

/** @type {(tree: Tree, isInLink?: boolean) => Child[]} */
const contents = ({ children }, isInLink = false) =>
  children.map((it) => (typeof it !== "string" ? element(it, isInLink) : isInLink ? it : withLinks(it)));

/** @param {Tree} tree */
function table({ detail, children }) {
  const sides = detail.split(",");
  const inside = (/** @type {Tree | string} */ node) => (typeof node === "string" ? [node] : node.children);
  const [header, ...rows] = children.map((row, index) => {
    const cell = (/** @type {Tree | string} */ node, /** @type {number} */ column) =>
      h(index ? "td" : "th", { class: sides[column] }, typeof node === "string" ? node : contents(node));
    return h("tr", {}, inside(row).map(cell));
  });
  return h("div", { class: "scroll", tabindex: 0 }, h("table", {}, h("thead", {}, header), h("tbody", {}, rows)));
}

/** @type {(tree: Tree, isInLink: boolean) => HTMLElement} */
function element(tree, isInLink) {
  const { name, detail } = tree;
  switch (name) {
    case "pre":
      return codeBlock(textOf(tree).replace(/\n$/, ""), detail.toLowerCase());
    case "code":
      return h("code", {}, textOf(tree));
    case "html":
      return h("p", {}, textOf(tree).trimEnd());
    case "heading":
      return h(/** @type {const} */ (["h2", "h3"])[Number(detail) - 1] ?? "h4", {}, contents(tree));
    case "ol":
      return h("ol", { start: detail }, contents(tree));
    case "table":
      return table(tree);
    case "a":
      return isInLink
        ? h("span", {}, contents(tree, true))
        : link(detail, textOf(tree) ? contents(tree, true) : detail);
    default:
      return h(PLAIN.find((tag) => tag === name) ?? "span", {}, contents(tree, isInLink));
  }
}

/** @param {Event[]} events of a block at the top level */
export function block(events) {
  const made = element(treeOf(events), false);
  if (!made.matches(".code")) made.dir = direction(made.textContent);
  return made;
}
