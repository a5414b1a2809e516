// Writes replies. One goes on while the user looks at another chat or page.

import { send } from "../lib/api.js";
import { keep } from "./history.js";

/** @import { Conversation, Message } from "./history.js" */
/** @import { Sampling } from "../lib/sampling.js" */

/** The conversations whose reply is being written, each with what stops it. @type {Map<Conversation, AbortController>} */
export const writing = new Map();

/** The data of a stream's events. @param {Response} response */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: {")))
      yield JSON.parse(line.slice("data: ".length));
  }
}

/**
 * Adds the next reply to a conversation, and calls `changed` as it grows.
 * @param {Conversation} conversation
 * @param {{model: string, system: string, sampling: Sampling}} settings
 * @param {() => void} changed
 */
export async function answer(conversation, { model, system, sampling }, changed) {
  const said = conversation.messages.filter(({ role, content, reasoning }) => role === "user" || content || reasoning);
  const turns = said.map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning }));
  const messages = system ? [{ role: "system", content: system }, ...turns] : turns;
  /** @type {Message} */
  const reply = { role: "assistant", content: "", model };
  const stop = new AbortController();
  conversation.messages.push(reply);
  writing.set(conversation, stop);
  keep(conversation);
  changed();
  try {
    const response = await send("v1/chat/completions", { ...sampling, model, messages, stream: true }, stop.signal);
    for await (const { error, choices, timings } of chunks(response)) {
      if (error) throw new Error(error.message);
      const [{ delta, finish_reason: finish }] = choices;
      reply.content += delta.content ?? "";
      if (delta.reasoning_content) reply.reasoning = (reply.reasoning ?? "") + delta.reasoning_content;
      if (finish) Object.assign(reply, { finish, timings });
      changed();
    }
    if (!reply.finish) throw new Error("The reply broke off.");
  } catch (error) {
    if (stop.signal.aborted) reply.finish = "cancelled";
    else reply.error = error instanceof TypeError ? "The connection broke." : /** @type {Error} */ (error).message;
  }
  // A conversation that was deleted meanwhile is no longer here.
  if (writing.delete(conversation)) keep(conversation);
  changed();
}
