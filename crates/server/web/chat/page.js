// The chat: its history, the conversation, and the field to write in.

import { call, poll } from "../lib/api.js";
import { formDialog, select } from "../lib/dialog.js";
import { h, render } from "../lib/dom.js";
import { button, empty, iconButton, placeholder } from "../lib/widgets.js";
import { begin, conversations, erase, title } from "./history.js";
import { editor, question, reply, sends } from "./message.js";
import { answer, writing } from "./reply.js";
import { change, editSettings, settings } from "./settings.js";

/** @import { Conversation, Message } from "./history.js" */

/** A reader who is this many pixels or fewer from the end follows the reply. */
const NEAR_END = 80;

// All of this outlasts a visit to another page.
let current = begin();
let editing = -1;
let frame = 0;
/** What stands in the conversation's place while there is no model to ask. @type {(() => HTMLElement) | null} */
let obstacle = null;

const input = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Write a message", onkeydown });
const [list, picker, thread, trigger] = [
  h("ul"),
  h("div", { class: "picker" }),
  h("div", { class: "thread" }),
  h("div"),
];
const scroller = h("div", { class: "scroller", tabindex: 0, role: "region", "aria-label": "Conversation" }, thread);
const history = h(
  "aside",
  { "aria-label": "History" },
  button("New chat", { onclick: () => show(begin()) }, "plus"),
  list,
);
const toggle = iconButton("history", "History", {
  class: "quiet square drawer",
  onclick: () => reveal(toggle.ariaExpanded !== "true"),
});

/** On a narrow screen the history takes the conversation's place. @param {boolean} isShown */
function reveal(isShown) {
  toggle.ariaExpanded = String(isShown);
}

/** @param {Conversation} conversation */
function show(conversation) {
  [current, editing] = [conversation, -1];
  reveal(false);
  thread.replaceChildren();
  draw();
  input.focus();
}

/** Drops the messages from `index` on, adds the user's if there is one, and asks. @type {(index: number, content?: string) => void} */
function ask(index, content) {
  current.messages.length = index;
  if (content) current.messages.push({ role: "user", content });
  editing = -1;
  answer(current, settings, () => {
    if (frame === 0) frame = requestAnimationFrame(draw);
  });
  draw();
  scroller.scrollTop = scroller.scrollHeight;
  input.focus();
}

function submit() {
  if (writing.has(current) || obstacle || !input.value.trim()) return;
  ask(current.messages.length, input.value);
  input.value = "";
}

/** @param {KeyboardEvent} event */
function onkeydown(event) {
  if (event.key === "Escape" && !writing.has(current)) scroller.focus();
  if (!sends(event)) return;
  event.preventDefault();
  submit();
}

const stop = () => writing.get(current)?.abort();

/** @param {number} index */
function edit(index) {
  editing = index;
  draw();
  (thread.querySelector("textarea") ?? input).focus();
}

/** @type {(message: Message, index: number) => HTMLElement} */
function turn(message, index) {
  const [isFree, isLast] = [!writing.has(current) && !obstacle, index === current.messages.length - 1];
  const props = { class: message.role, key: index, "aria-label": message.role === "user" ? "You" : "Reply" };
  const done = (/** @type {string | null} */ content) => (content ? ask(index, content) : edit(-1));
  if (index === editing) return h("article", props, editor(message, done));
  if (message.role === "user") return h("article", props, question(message, isFree && (() => edit(index))));
  return h("article", props, reply(message, isLast && writing.has(current), isFree && isLast && (() => ask(index))));
}

/** @param {Conversation} conversation */
function entry(conversation) {
  const remove = () =>
    formDialog("Delete this chat?", "Delete", h("p", { class: "wide" }, title(conversation)), () => {
      writing.get(conversation)?.abort();
      writing.delete(conversation);
      erase(conversation);
      show(conversation === current ? begin() : current);
    });
  const props = { class: "quiet", onclick: () => show(conversation), "aria-current": String(conversation === current) };
  return h(
    "li",
    { key: conversation.id },
    button(title(conversation), props),
    iconButton("trash", "Delete", { onclick: remove }),
  );
}

function draw() {
  frame = 0;
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight <= NEAR_END;
  const welcome = empty(
    "chat",
    "Ask anything",
    "The model runs on this server, and only this browser keeps the history.",
  );
  render(thread, current.messages.length ? current.messages.map(turn) : (obstacle?.() ?? welcome));
  render(
    list,
    conversations.length ? conversations.map(entry) : h("li", { class: "note" }, "Earlier chats show here."),
  );
  const [symbol, name, onclick] = writing.has(current)
    ? /** @type {const} */ (["stop", "Stop", stop])
    : /** @type {const} */ (["send", "Send", submit]);
  render(trigger, iconButton(symbol, name, { class: "primary square", onclick, disabled: obstacle !== null }));
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** The names that can be asked for, and the one to begin with. Polling `/v1/models` instead would fill the log. */
async function fetchModels() {
  /** @type {{models: Array<{name: string, state: string, task?: string, fit?: {fits: boolean}}>, aliases: object}} */
  const { models, aliases } = await call("admin/models");
  const usable = models.filter(({ task, fit }) => task === "completion" && fit?.fits);
  /** @type {{adapters: Array<{name: string}>}} */
  const { adapters } = await call("admin/adapters");
  const names = new Set([...usable, ...adapters].map(({ name }) => name).concat(Object.keys(aliases)));
  return { names: [...names], usual: (usable.find(({ state }) => state === "loaded") ?? usable[0])?.name };
}

/** @type {(root: HTMLElement, signal: AbortSignal) => void} */
export function mount(root, signal) {
  const tools = h(
    "header",
    {},
    h("h1", {}, "Chat"),
    toggle,
    picker,
    button("Sampling", { onclick: editSettings }, "settings"),
  );
  root.append(tools, history, scroller, h("div", { class: "composer" }, input, trigger));
  root.addEventListener("keydown", ({ key }) => key === "Escape" && stop());
  poll(signal, 5000, fetchModels, (found, error) => {
    if (found?.usual && !found.names.includes(settings.model)) settings.model = found.usual;
    const onchange = (/** @type {{target: HTMLSelectElement}} */ { target }) => change({ model: target.value });
    const choices = found?.names.map((name) => [name]) ?? [];
    render(picker, choices.length > 0 && select({ "aria-label": "Model", onchange }, choices, settings.model));
    const none = () =>
      empty("models", "No models yet", "Download one on the ", h("a", { href: "#models" }, "Models"), " page.");
    obstacle = found ? (found.usual ? null : none) : () => placeholder(error);
    draw();
  });
  show(current);
}
