// The conversations, which only this browser keeps. Each is stored alone, so two tabs do not undo each other's.

import { load, names, save } from "../lib/storage.js";
import { toast } from "../lib/widgets.js";

/**
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {string} [finish]
 * @property {string} [error]
 * @property {Record<string, number>} [timings]
 */
/** @typedef {{id: string, changed: number, messages: Message[]}} Conversation */

/** Newest first. */
export const conversations = names("chat.")
  .map((name) => /** @type {Conversation} */ (load(name, {})))
  .filter(({ messages }) => Array.isArray(messages) && messages.length > 0)
  .sort((a, b) => b.changed - a.changed);

/** It is listed once it is kept. @returns {Conversation} */
export const begin = () => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), changed: 0, messages: [] });

/** @param {Conversation} conversation */
function unlist(conversation) {
  if (conversations.includes(conversation)) conversations.splice(conversations.indexOf(conversation), 1);
}

/** @param {Conversation} conversation */
export function keep(conversation) {
  conversation.changed = Date.now();
  unlist(conversation);
  conversations.unshift(conversation);
  if (!save(`chat.${conversation.id}`, conversation)) {
    toast("The browser has no room to keep this chat. Delete some older ones.", "bad");
  }
}

/** @param {Conversation} conversation */
export function erase(conversation) {
  unlist(conversation);
  save(`chat.${conversation.id}`, null);
}

/** @param {Conversation} conversation */
export const title = ({ messages }) => messages[0].content.trim().slice(0, 80);
