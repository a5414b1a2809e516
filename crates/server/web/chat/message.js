// One message of a conversation, with what can be done to it.

import { h } from "../lib/dom.js";
import { duration, percent, plural, rate } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { button, copyButton, iconButton, problem } from "../lib/widgets.js";
import { markdown } from "./markdown.js";

/** @import { Message } from "./history.js" */

/** @type {Record<string, string>} */
const ENDINGS = { cancelled: "stopped", length: "cut at the token limit" };

/** Whether a key sends what is being typed. @param {KeyboardEvent} event */
export const sends = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;

/** @param {Record<string, number>} timings */
function speed({ predicted_n: tokens, predicted_ms: time, prompt_ms: first, prompt_n: computed, cache_n: cached }) {
  return [
    time > 0 && `${rate((1000 * (tokens - 1)) / time)} tokens/s`,
    plural(tokens, "token"),
    `first after ${duration(first / 1000)}`,
    cached > 0 && `${percent(cached, cached + computed)} cached`,
  ];
}

/** @type {(message: Message, edit: (() => void) | false) => HTMLElement[]} */
export const question = ({ content }, edit) => [
  h("div", { class: "bubble" }, content),
  h("footer", {}, copyButton(content), edit && iconButton("edit", "Edit", { onclick: edit })),
];

/** @type {(message: Message, done: (content: string | null) => void) => HTMLElement} */
export function editor({ content }, done) {
  // The field on the page is that of the first render, which is not always this one.
  const submit = (/** @type {Event} */ { target }) => {
    const text = /** @type {Element} */ (target).closest(".editor")?.querySelector("textarea")?.value;
    if (text?.trim()) done(text);
  };
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key === "Escape") done(null);
    if (!sends(event)) return;
    event.preventDefault();
    submit(event);
  };
  const text = h("textarea", { "aria-label": "Edited message", onkeydown }, content);
  const buttons = [
    button("Cancel", { class: "small", onclick: () => done(null) }),
    button("Send again", { class: "small primary", onclick: submit }),
  ];
  return h(
    "div",
    { class: "editor", key: "editor" },
    text,
    h("footer", {}, h("small", {}, "This replaces what follows."), buttons),
  );
}

/** @type {(message: Message, isWriting: boolean, regenerate: (() => void) | false) => Array<HTMLElement | false>} */
export function reply({ content, reasoning, model, finish, error, timings }, isWriting, regenerate) {
  const remarks = [model, ENDINGS[finish ?? ""], ...(timings ? speed(timings) : [])].filter(Boolean);
  const summary = h("summary", {}, icon("chevron"), isWriting && !content ? "Reasoning…" : "Reasoning");
  return [
    !!reasoning && h("details", { key: "reasoning" }, summary, markdown(reasoning)),
    markdown(content),
    !!error && problem(error),
    isWriting
      ? h("div", { class: "typing", key: "typing", role: "img", "aria-label": "Writing" })
      : h(
          "footer",
          { key: "footer" },
          copyButton(content),
          regenerate && iconButton("regenerate", "Regenerate", { onclick: regenerate }),
          h("small", {}, remarks.join(" · ")),
        ),
  ];
}
