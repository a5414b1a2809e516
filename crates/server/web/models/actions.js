// The dialogs that change a model or start a job.

import { call } from "../lib/api.js";
import { field, formDialog, numberInput, numbers, select, textInput } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { toast } from "../lib/widgets.js";
import { contextField, isSet, loadingFields, readChanges, replyFields, valueInput } from "./preset.js";

/** @import { Model } from "./page.js" */
/** @import { Preset } from "./preset.js" */
/** @typedef {(model: Model, refresh: () => unknown) => void} Action */

/** @param {string} text */
const about = (text) => h("p", { class: "note wide" }, text);

/** @type {(job: object, refresh: () => unknown) => Promise<void>} */
async function queue(job, refresh) {
  toast(`Job ${(await call("admin/jobs", job)).id} is queued.`);
  await refresh();
  document.querySelector('[aria-label="Jobs"]')?.scrollIntoView({ block: "nearest" });
}

/** @param {() => unknown} refresh */
export function download(refresh) {
  const id = textInput("model", { required: true, placeholder: "HuggingFaceTB/SmolLM2-360M-Instruct" });
  const hint = "org/repo, org/repo:Q4_K_M for one GGUF file, or a pasted address. It is checked before it downloads.";
  formDialog("Download a model", "Download", field("Hub id", id, hint), ({ model }) =>
    queue({ kind: "pull", model: model.trim() }, refresh),
  );
}

/** A model's table as one level: its own keys win over those of its `defaults`. @type {(settings: Preset) => Preset} */
const flattened = ({ defaults, ...own }) => ({
  ...defaults,
  ...Object.fromEntries(Object.entries(own).filter(([, value]) => isSet(value))),
});

/** Puts each change where the table has that key. @type {(settings: Preset, changes: Preset) => Preset} */
function placed({ defaults, ...own }, changes) {
  const entries = Object.entries(changes);
  const below = entries.filter(([key]) => !(key in own) || isSet(defaults[key]));
  const above = entries.filter(([key]) => key in own && (isSet(own[key]) || !isSet(defaults[key])));
  return {
    ...Object.fromEntries(above),
    ...(below.length > 0 && { defaults: { ...defaults, ...Object.fromEntries(below) } }),
  };
}

/** @type {Action} */
export function configure({ name, settings, task }, refresh) {
  const [generates, now] = [task === "completion", flattened(settings)];
  const fields = [
    about("These are kept in settings.toml."),
    field("Idle time-out", valueInput("idle_timeout", now), "Such as 90 or 5m. 0 is never."),
    h("h3", { class: "wide" }, "From the next load"),
    contextField(now),
    generates && [field("Most streams", valueInput("max_streams", now)), loadingFields(now), replyFields(now)],
  ];
  formDialog(`Settings of ${name}`, "Save", fields, async (values) => {
    // The route replaces `defaults` whole, and another tab may have changed it.
    /** @type {{models: Model[]}} */
    const { models } = await call("admin/models");
    const latest = models.find((model) => model.name === name)?.settings ?? settings;
    const body = { model: name, settings: placed(latest, readChanges(now, values)) };
    const { awaits_reload: awaits } = await call("admin/models/settings", body);
    toast(awaits ? "Saved. Unload the model for all of it to apply." : "Saved.");
    refresh();
  });
}

/** @type {Action} */
export function benchmark({ name }, refresh) {
  const fields = [
    about("It measures prefill and decode in a process of its own. Other requests lower its figures."),
    field("Prompt tokens", numberInput("prefill", null)),
    field("Generated tokens", numberInput("generate", null)),
    field("Timed runs", numberInput("repeats", null)),
  ];
  formDialog(`Benchmark ${name}`, "Start", fields, (values) =>
    queue({ kind: "benchmark", model: name, ...numbers(values, ["prefill", "generate", "repeats"]) }, refresh),
  );
}

/** @type {Action} */
export function quantize({ name }, refresh) {
  const choices = (/** @type {number[]} */ ...values) => values.map((value) => [String(value)]);
  const fields = [
    about("It writes a smaller copy, which is then listed here. The original stays as it is."),
    field("Bits for each weight", select({ name: "bits" }, choices(2, 3, 4, 5, 6, 8), "4")),
    field("Group size", select({ name: "group_size" }, [["", "Default"], ...choices(32, 64, 128)])),
    field("Name of the copy", textInput("name", { placeholder: "The model's, with its bits" })),
  ];
  formDialog(`Quantize ${name}`, "Start", fields, (values) => {
    const options = { ...numbers(values, ["bits", "group_size"]), name: values.name.trim() || null };
    return queue({ kind: "quantize", model: name, ...options }, refresh);
  });
}
