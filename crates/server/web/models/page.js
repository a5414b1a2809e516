// Every model with its fit and its state, and the jobs, aliases, profiles and adapters beside them.

import { call, poll } from "../lib/api.js";
import { h, render } from "../lib/dom.js";
import { bytes, compact, count, duration, NONE, plural, sum } from "../lib/format.js";
import { attempt, badge, button, card, facts, iconButton, pageHead, placeholder, problem } from "../lib/widgets.js";
import { benchmark, configure, download, quantize } from "./actions.js";
import { adaptersCard } from "./adapters.js";
import { jobsCard } from "./jobs.js";
import { aliasesCard, profilesCard } from "./names.js";
import { removeModel, unfinishedCard } from "./removal.js";
import { fetchOffer, suggestionsCard } from "./suggestions.js";

/** @typedef {Record<string, Record<string, number>>} Terms bytes by kind of memory and by use */
/**
 * A model of `/admin/models`. An unusable one has no fit, and nothing that its files would tell.
 * @typedef {Record<"name" | "path" | "source" | "state" | "family" | "task" | "format" | "weight_type", string> &
 *   Record<"parameters" | "size" | "running_streams", number> &
 *   Record<"removable" | "awaits_reload" | "unloads_when_idle", boolean> & {
 *   error: string | null,
 *   variant_of: string | null,
 *   fit: {fits: boolean, reason: string | null, device: string, offloaded: number, context: number,
 *     full_context: number, memory: Terms},
 *   settings: Record<string, any>,
 *   memory: Terms,
 *   unloads_in_seconds: number | null,
 * }} Model
 */

/** Whose a model is, by its `source`. @type {Record<string, string>} */
const SOURCES = {
  named: "named at the start",
  folder: "in a folder of models",
  hub: "in the hub cache",
  ollama: "in Ollama's library",
  lmstudio: "in LM Studio's library",
};

/** @param {Terms} terms */
const total = (terms) => bytes(sum(Object.values(terms).flatMap(Object.values)));

/** The same without the room that is only kept free. @param {Terms} terms */
const resident = (terms) => bytes(sum(Object.values(terms).flatMap(({ buffers: _, ...rest }) => Object.values(rest))));

/** @param {Model} model */
const generates = ({ task }) => task === "completion";

/** @param {Model} model */
function fitFacts({ fit, size, state, memory }) {
  const context = count(fit.context) + (fit.context < fit.full_context ? ` of ${count(fit.full_context)}` : "");
  return facts([
    ["On disk", bytes(size)],
    state === "loaded" ? ["In memory", resident(memory)] : ["Needs up to", total(fit.memory)],
    ["Context", fit.fits ? context : NONE],
    ["Runs on", fit.device.toUpperCase() + (fit.offloaded > 0 ? `, with ${bytes(fit.offloaded)} in main memory` : "")],
  ]);
}

/** @type {(model: Model, refresh: () => unknown) => HTMLElement} */
const removeButton = (model, refresh) =>
  iconButton("trash", "Remove", {
    onclick: () => removeModel(model, refresh),
    ...(!model.removable && { disabled: true, title: "Its files are not Dalsegno's to remove" }),
  });

/** @type {(model: Model, refresh: () => unknown) => HTMLElement} */
function actions(model, refresh) {
  const { name, state, fit, settings } = model;
  const post = (/** @type {string} */ verb, more = {}) =>
    attempt(() => call(`admin/models/${verb}`, { model: name, ...more })).then(refresh);
  const isIn = state === "loaded" || state === "unloading";
  // A disabled button would lose the focus while the model loads.
  const isChanging = state === "loading" || state === "unloading";
  const onclick = () => isChanging || post(isIn ? "unload" : "load");
  const pin = () => post("settings", { settings: { pin: !settings.pin } });
  const load = button(isIn ? "Unload" : "Load", {
    class: "small load",
    onclick,
    disabled: !fit.fits && !isIn,
    "aria-disabled": String(isChanging),
  });
  // The rest belongs to the model that it is a copy of.
  if (model.variant_of) return h("div", { class: "actions" }, load);
  return h(
    "div",
    { class: "actions" },
    load,
    iconButton("pin", "Pin", {
      onclick: pin,
      "aria-pressed": String(settings.pin),
      disabled: !fit.fits && !settings.pin,
    }),
    iconButton("settings", "Settings", { onclick: () => configure(model, refresh) }),
    iconButton("benchmark", "Benchmark", { onclick: () => benchmark(model, refresh), disabled: !generates(model) }),
    iconButton("quantize", "Quantize", {
      onclick: () => quantize(model, refresh),
      disabled: !generates(model) || model.format === "GGUF",
    }),
    removeButton(model, refresh),
  );
}

/** @type {(model: Model, refresh: () => unknown) => HTMLElement} */
function row(model, refresh) {
  const { name, path, state, error, fit, running_streams: streams, unloads_in_seconds: left } = model;
  const origin = model.variant_of ? `a profile's copy of ${model.variant_of}` : SOURCES[model.source];
  const remarks = fit
    ? [
        `${model.family} ${compact(model.parameters)}`,
        `${model.format} ${model.weight_type}`,
        !generates(model) && `for ${model.task}`,
        origin,
        model.settings.pin && !model.variant_of && "pinned",
        streams > 0 && plural(streams, "stream"),
        model.unloads_when_idle
          ? "unloads once its replies have ended"
          : streams === 0 && left !== null && `unloads in ${duration(left)}`,
        model.awaits_reload && "new settings wait for the next load",
      ]
    : [origin, path];
  const title = h("span", { title: path }, h("h3", {}, name), badge(fit?.fits === false ? "too_large" : state));
  const failure = error ?? (fit?.reason && `It does not fit: ${fit.reason}`);
  return h(
    "li",
    { key: name, class: fit ? "model" : "model unusable", "aria-label": name },
    h("div", { class: "cell" }, title, h("small", {}, remarks.filter(Boolean).join(" · "))),
    fit
      ? [fitFacts(model), actions(model, refresh)]
      : model.removable && h("div", { class: "actions" }, removeButton(model, refresh)),
    failure && problem(failure),
  );
}

async function fetchAll() {
  /** @type {[import("./names.js").Names & {models: Model[], unfinished: import("./removal.js").Unfinished[]}, ...any[]]} */
  const [catalog, { jobs }, { adapters }] = await Promise.all([
    call("admin/models"),
    call("admin/jobs"),
    call("admin/adapters"),
  ]);
  return { ...catalog, jobs, adapters, offer: await fetchOffer(catalog.models) };
}

/** @type {(root: HTMLElement, signal: AbortSignal) => void} */
export function mount(root, signal) {
  const refresh = poll(signal, 1000, fetchAll, (data, error) => {
    const get = button("Download a model", { class: "primary", onclick: () => download(refresh) }, "download");
    const head = pageHead("Models", "Each loads on its first request. A pinned one stays in memory.", get);
    if (!data) return render(root, head, placeholder(error));
    const { models, unfinished, jobs, adapters, offer } = data;
    const usable = models.filter(({ fit, variant_of: original }) => fit && !original);
    const bases = usable.filter(generates).map(({ name }) => name);
    const targets = [...usable, ...adapters].map(({ name }) => name);
    const advice = h(
      "p",
      { class: "note" },
      "None. Models of Ollama and LM Studio show here by themselves, and those of a folder with ",
      h("code", {}, "--model-dir"),
      ".",
    );
    const list = h(
      "ul",
      { class: "rows" },
      models.map((model) => row(model, refresh)),
    );
    const loaded = `${models.filter(({ state }) => state === "loaded").length} of ${models.length} loaded`;
    render(
      root,
      head,
      offer && suggestionsCard(offer, refresh),
      card("On this machine", models.length > 0 && loaded, models.length ? list : advice),
      unfinished.length > 0 && unfinishedCard(unfinished, refresh),
      jobsCard(jobs, refresh),
      aliasesCard(data, targets, refresh),
      profilesCard(data, refresh),
      (bases.length > 0 || adapters.length > 0) && adaptersCard(adapters, bases, refresh),
    );
  });
}
