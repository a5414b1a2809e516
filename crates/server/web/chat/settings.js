// What the next reply is asked for with. A chat has its own model and system message; the rest is the same for all.
// The settings are read anew for each use, and only what the user changed is written, for other tabs change them too.

import { put, records } from "../lib/database.js";
import { field, formDialog, numberInput, numbers } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { readSampling, samplingFields } from "../lib/sampling.js";
import { load, save } from "../lib/storage.js";
import { toast } from "../lib/widgets.js";
import { thread } from "./history.js";

/** `model` and `system` are what a new chat begins with. @typedef {{model: string, system: string, sampling: Sampling}} Settings */
/** @import { Sampling } from "../lib/sampling.js" */

/** @returns {Settings} */
export const settings = () => load("reply", { model: "", system: "", sampling: {} });

/** @param {Partial<Settings>} changes */
export function change(changes) {
  if (!save("reply", { ...settings(), ...changes })) toast("The browser keeps this only until the tab closes.", "bad");
}

/** @type {(chat: string) => string} */
export const systemOf = (chat) => records(chat).get("system") ?? settings().system;

/** A chat with no message has none yet. @type {(chat: string) => string | undefined} */
export const modelOf = (chat) =>
  records(chat).get("model") ?? thread(chat).findLast(({ message }) => message.model)?.message.model;

/** For this chat and new ones. @type {(chat: string, model: string) => void} */
export function chooseModel(chat, model) {
  change({ model });
  if (thread(chat).length > 0) put(chat, { model });
}

/** @type {(chat: string, onSaved: () => void) => void} */
export function editSettings(chat, onSaved) {
  const [{ sampling }, system] = [settings(), systemOf(chat)];
  const text = h("textarea", { name: "system", rows: 3, dir: "auto", placeholder: "The model's own" }, system);
  const seed = numberInput("seed", sampling.seed, { min: 0, max: Number.MAX_SAFE_INTEGER, placeholder: "Drawn" });
  const fields = [
    field("System message", text, "For this chat and new ones."),
    samplingFields(sampling),
    field("Seed", seed),
  ];
  formDialog("Sampling", "Save", fields, (values) => {
    const typed = Object.entries({ ...readSampling(values), ...numbers(values, ["seed"]) });
    const changed = typed.filter(([name, value]) => value !== (sampling[name] ?? null));
    change({ sampling: { ...settings().sampling, ...Object.fromEntries(changed) } });
    if (text.value === system) return;
    change({ system: text.value });
    if (records(chat).has("system")) put(chat, { system: text.value });
    onSaved();
  });
}
