// The fields that a model's settings and a profile share.

import { field, select, textInput } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { readSampling, samplingFields } from "../lib/sampling.js";

/** @import { Values } from "../lib/dialog.js" */
/** Keys of a table in `settings.toml`. Null is one that is not set. @typedef {Record<string, any>} Preset */

const KV_TYPES = [["", "Default"], ["f16"], ["q8"], ["q4"]];

/** Each stop text has a line, so its own line breaks are spelled out. @param {string[]} [stop] */
const stopLines = (stop = []) => stop.map((text) => text.replaceAll("\n", "\\n")).join("\n");

/** A field whose value the server reads, units and all. @type {(name: string, now: Preset) => HTMLElement} */
export const valueInput = (name, now) => textInput(name, { value: now[name], placeholder: "Default", class: "short" });

/** @type {(text: string) => string | number | null} */
const readValue = (text) => (/^-?\d{1,15}$/.test(text.trim()) ? Number(text) : text.trim() || null);

/** @type {(name: string, text: string | null, placeholder: string) => HTMLElement} */
const textArea = (name, text, placeholder) => h("textarea", { name, rows: 2, dir: "auto", placeholder }, text);

/** @param {Preset} now */
export const contextField = (now) => field("Context", valueInput("context", now), "Tokens, such as 32k.");

/** @param {Preset} now */
export const loadingFields = (now) => [
  field("KV cache", select({ name: "kv" }, KV_TYPES, now.kv)),
  field("Drafter", valueInput("draft", now), "auto, off, lookup, mtp or a model."),
  field("Chat template", textArea("chat_template", now.chat_template, "The model's own"), "A template, or its file."),
];

/** @param {Preset} now */
export const replyFields = (now) => [
  h("h3", { class: "wide" }, "For requests that do not say"),
  field("System message", textArea("system", now.system, "The model's own")),
  samplingFields(now),
  field("Seed", valueInput("seed", now)),
  field("Stop at", textArea("stop", stopLines(now.stop), "Nothing"), "One text on each line. \\n is a line break."),
];

/**
 * Only the keys that the user changed, so that what was set elsewhere meanwhile stays.
 * @type {(now: Preset, values: Values) => Preset}
 */
export function readChanges(now, values) {
  const sampling = readSampling(values);
  const read = (/** @type {string} */ name) => {
    const text = values[name];
    if (name in sampling) return sampling[name];
    if (name === "system" || name === "chat_template") return text || null;
    if (name !== "stop") return readValue(text);
    const lines = text.split("\n").filter(Boolean);
    return lines.length > 0 ? lines.map((line) => line.replaceAll("\\n", "\n")) : null;
  };
  // A field turns every kind of line break into one.
  const shown = (/** @type {string} */ name) =>
    (name === "stop" ? stopLines(now.stop) : String(now[name] ?? "")).replace(/\r\n?/g, "\n");
  const changed = Object.keys(values).filter((name) => values[name] !== shown(name));
  return Object.fromEntries(changed.map((name) => [name, read(name)]));
}

/** @param {unknown} value */
export const isSet = (value) => value !== null && value !== undefined && !(Array.isArray(value) && value.length === 0);
