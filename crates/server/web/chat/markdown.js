// Shows a reply's Markdown, which the server parses. Until it has, or if it cannot, the text shows as it is.
//
// Of a growing reply only the last blocks are parsed and drawn again, and the longer they are the less often, so each
// second of it costs the same. Once it has ended it is parsed whole, for a link may be defined far from its use.

import { Refusal, send } from "../lib/api.js";
import { h, renderAfter } from "../lib/dom.js";
import { direction } from "./direction.js";
import { block } from "./elements.js";

/** @typedef {{line: number, events: import("./elements.js").Event[]}} Block */
/**
 * @typedef {object} View
 * @property {string} text what is to be shown
 * @property {boolean} isGrowing
 * @property {{blocks: number, length: number}} settled the start of the text, which more text cannot change
 * @property {{text: string, isGrowing: boolean} | null} shown what the element has
 * @property {number} due when it may be parsed again
 */

/** The last block may yet turn out to belong to the one before it, as `2` does once it is `2.`. */
const OPEN_BLOCKS = 2;
const LEAST_PAUSE_MILLISECONDS = 30;
const CHARACTERS_A_MILLISECOND = 200;
const RETRY_MILLISECONDS = 2000;

// CommonMark takes `**注意：**这里` for plain text, since it expects a space after the mark. With a character between the
// punctuation and the mark it is bold. This one is reserved for a program's own use, and is taken out again.
const FILLER = "\ufdd0";
const CJK = String.raw`[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]`;
const TIGHT_MARK = new RegExp(
  [
    [String.raw`[^\P{P}*]`, CJK],
    ["[、。！），：；？」』】》（「『【《]", String.raw`[\p{L}\p{N}]`],
  ]
    .map(([stop, letter]) => String.raw`(?<=${stop})(?=\*\*${letter})|(?<=${letter}\*\*)(?=${stop})`)
    .join("|"),
  "gu",
);

/** @type {WeakMap<HTMLElement, View>} */
const views = new WeakMap();
/** The elements that wait to be parsed. @type {Set<HTMLElement>} */
const waiting = new Set();
let isParsing = false;

/** @type {(text: string) => Promise<Block[]>} */
async function parse(text) {
  const response = await send("admin/markdown", { body: { text: text.toWellFormed().replace(TIGHT_MARK, FILLER) } });
  return JSON.parse((await response.text()).replaceAll(FILLER, "")).blocks;
}

/** @param {string} text */
const unparsed = (text) => text && h("p", { class: "unparsed", dir: direction(text) }, text);

/** @type {(text: string, line: number) => number} */
const startOfLine = (text, line) => text.split("\n", line).reduce((start, { length }) => start + length + 1, 0);

/** @type {(root: HTMLElement, view: View) => Promise<void>} */
async function refresh(root, view) {
  const { text, isGrowing } = view;
  const from = isGrowing ? view.settled : { blocks: 0, length: 0 };
  const rest = text.slice(from.length);
  /** @type {Block[] | Error} */
  const blocks = await parse(rest).catch((error) => error);
  if (views.get(root) !== view) return;
  const pause = Math.max(LEAST_PAUSE_MILLISECONDS, rest.length / CHARACTERS_A_MILLISECOND);
  view.due = performance.now() + (blocks instanceof Error ? RETRY_MILLISECONDS : pause);
  if (blocks instanceof Error) {
    if (view.shown?.text !== text) renderAfter(root, view.settled.blocks, unparsed(text.slice(view.settled.length)));
    // A text that is too long would be refused again.
    view.shown = blocks instanceof Refusal && blocks.status === 400 ? { text, isGrowing } : null;
  } else {
    const elements = blocks.map(({ events }) => block(events));
    renderAfter(root, from.blocks, elements);
    const ended = Math.max(0, blocks.length - OPEN_BLOCKS);
    const length = ended > 0 ? startOfLine(rest, blocks[ended].line) : 0;
    view.settled = { blocks: from.blocks + ended, length: from.length + length };
    view.shown = { text, isGrowing };
  }
  root.dispatchEvent(new Event("parsed", { bubbles: true }));
}

/** One request at a time leaves the browser's few connections to the replies. The newest message goes first. */
async function parseWaiting() {
  if (isParsing) return;
  isParsing = true;
  // The other messages of this render join first.
  await null;
  for (let root = [...waiting].pop(); root; root = [...waiting].pop()) {
    const view = /** @type {View} */ (views.get(root));
    if (root.isConnected) await refresh(root, view);
    waiting.delete(root);
    if (root.isConnected) schedule(root);
  }
  isParsing = false;
}

/** @type {WeakSet<View>} */
const pausing = new WeakSet();

/** @param {HTMLElement} root */
function schedule(root) {
  const view = /** @type {View} */ (views.get(root));
  const { text, isGrowing, shown, due } = view;
  if (!text || (shown?.text === text && shown.isGrowing === isGrowing) || pausing.has(view)) return;
  if (due <= performance.now()) {
    waiting.add(root);
    return void parseWaiting();
  }
  pausing.add(view);
  setTimeout(() => pausing.delete(view) && root.isConnected && schedule(root), due - performance.now());
}

/** @type {(root: HTMLElement, text: string, isGrowing: boolean) => void} */
function paint(root, text, isGrowing) {
  const view = views.get(root);
  if (view?.text && (text === view.text || (view.isGrowing && text.startsWith(view.text)))) {
    Object.assign(view, { text, isGrowing });
  } else {
    views.set(root, { text, isGrowing, settled: { blocks: 0, length: 0 }, shown: null, due: 0 });
    root.replaceChildren(unparsed(text));
  }
  schedule(root);
}

/** It sends a `parsed` event whenever it has changed by itself. @type {(text: string, isGrowing: boolean) => HTMLElement} */
export const markdown = (text, isGrowing) =>
  h("div", { class: "markdown", "data-painted": true, paint: (root) => paint(root, text, isGrowing) });
