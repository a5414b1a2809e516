// The fields for sampling, which a chat and a model's defaults share.

import { field, numberInput, numbers, select } from "./dialog.js";
import { label } from "./format.js";

/** @import { Values } from "./dialog.js" */
/** @typedef {Record<string, any>} Sampling fields of a chat completion; null leaves one to the server */

const NUMBERS = [
  { name: "temperature", text: "Temperature", limits: { min: 0, max: 1000, step: "any" } },
  { name: "max_tokens", text: "Most tokens", limits: {} },
  { name: "top_p", text: "Top p", limits: { min: 0, max: 1, step: "any" } },
  { name: "top_k", text: "Top k", limits: { min: 0 } },
  { name: "min_p", text: "Min p", limits: { min: 0, max: 1, step: "any" } },
  { name: "repetition_penalty", text: "Repetition penalty", limits: { min: 0.01, step: "any" } },
];

const EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"].map((effort) => [effort, label(effort)]);

/** @param {Sampling} now */
export const samplingFields = (now) => [
  NUMBERS.map(({ name, text, limits }) => field(text, numberInput(name, now[name], limits))),
  field("Reasoning effort", select({ name: "reasoning_effort" }, [["", "Default"], ...EFFORTS], now.reasoning_effort)),
];

/** @type {(values: Values) => Sampling} */
export function readSampling(values) {
  const names = NUMBERS.map(({ name }) => name);
  return { ...numbers(values, names), reasoning_effort: values.reasoning_effort || null };
}
