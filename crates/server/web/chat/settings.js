// What the next reply is asked for with.

import { field, formDialog, numberInput, numbers } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { readSampling, samplingFields } from "../lib/sampling.js";
import { load, save } from "../lib/storage.js";

/** @type {{model: string, system: string, sampling: import("../lib/sampling.js").Sampling}} */
export const settings = load("reply", { model: "", system: "", sampling: {} });

/** @param {Partial<typeof settings>} changes */
export function change(changes) {
  save("reply", Object.assign(settings, changes));
}

export function editSettings() {
  const system = h("textarea", { name: "system", rows: 3, placeholder: "The model's own" }, settings.system);
  const seed = numberInput("seed", settings.sampling.seed, {
    min: 0,
    max: Number.MAX_SAFE_INTEGER,
    placeholder: "Drawn",
  });
  const fields = [field("System message", system), samplingFields(settings.sampling), field("Seed", seed)];
  formDialog("Sampling", "Save", fields, (values) =>
    change({ system: values.system, sampling: { ...readSampling(values), ...numbers(values, ["seed"]) } }),
  );
}
