// A block of code, coloured by the few rules that most languages share.

import { h } from "../lib/dom.js";
import { copyButton } from "../lib/widgets.js";

const KEYWORDS =
  `as async await break case catch class const continue def do elif else enum except export false False fi
  finally fn for from func function if impl import in interface let loop match mod mut new nil None null package pub raise
  return self static struct switch then this throw trait true True try type use var void while with yield`.split(/\s+/);

const HASH_COMMENTS = /^(python|py|sh|bash|zsh|shell|ruby|rb|toml|yaml|yml|r|perl|dockerfile|make)$/;
const PLAIN = /^(|text|txt|plain|plaintext|markdown|md|output|diff)$/;
const KINDS = ["comment", "string", "number", "keyword"];

/** @type {(code: string, language: string) => Array<string | HTMLElement>} */
function colored(code, language) {
  const comment = HASH_COMMENTS.test(language) ? "(?<!\\S)#.*" : "//.*|/\\*[^]*?(?:\\*/|$)";
  const string = `"(?:[^"\\\\\\n]|\\\\.){0,500}"|(?<![&<])'(?:[^'\\\\\\n]|\\\\.){0,500}'`;
  const token = new RegExp(`(${comment})|(${string})|\\b(\\d[\\w.]*)|\\b(${KEYWORDS.join("|")})\\b`);
  // Splitting gives the text between two tokens, and then one entry for each kind.
  return code.split(token).map((text, index) => {
    const kind = KINDS[(index % (KINDS.length + 1)) - 1];
    return text && kind ? h("span", { class: kind }, text) : text;
  });
}

/** @type {(code: string, language: string) => HTMLElement} */
export const codeBlock = (code, language) =>
  h(
    "figure",
    { class: "code" },
    h("figcaption", {}, language || "text", copyButton(code, "Copy the code")),
    h("pre", { tabindex: 0 }, h("code", {}, PLAIN.test(language) ? code : colored(code, language))),
  );
