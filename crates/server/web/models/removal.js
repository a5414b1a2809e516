// Frees the disk of a model, or of a download that never ended. The routes do not ask twice, so these do.

import { call } from "../lib/api.js";
import { confirmRemoval } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { badge, button, card, toast } from "../lib/widgets.js";

/** @import { Model } from "./page.js" */
/** @typedef {{name: string, size: number, running: boolean}} Unfinished */

/** @type {(route: string, model: string, refresh: () => unknown) => Promise<void>} */
async function remove(route, model, refresh) {
  /** @type {{freed: number, broken_aliases?: string[]}} */
  const { freed, broken_aliases: broken = [] } = await call(route, { model });
  const text = `Removed ${model}, which freed ${bytes(freed)}.`;
  if (broken.length > 0) toast(`${text} These aliases now stand for nothing: ${broken.join(", ")}.`, "bad");
  else toast(text);
  await refresh();
}

/** @type {(model: Model, refresh: () => unknown) => void} */
export function removeModel({ name, path, size, source }, refresh) {
  // As with `rm`, an id without a quantization stands for all that it covers.
  const isWhole = source === "hub" && !name.includes(":");
  const effects = [
    `Its files (${bytes(size)}) are deleted for good, with its settings and its cached prompts.`,
    ...(isWhole ? [`So is all else of ${name} in the hub cache, such as its GGUF files.`] : []),
    path,
    source === "hub" ? "Other programs that use the hub cache lose it too." : "Of a link, only the link is deleted.",
  ];
  confirmRemoval(name, effects, () => remove("admin/models/remove", name, refresh));
}

/** @type {(downloads: Unfinished[], refresh: () => unknown) => HTMLElement} */
export function unfinishedCard(downloads, refresh) {
  const row = (/** @type {Unfinished} */ { name, size, running }) => {
    const effects = [`The ${bytes(size)} that have come are deleted, so a later download starts anew.`];
    const onclick = () => confirmRemoval(name, effects, () => remove("admin/downloads/remove", name, refresh));
    return h(
      "li",
      { key: name, class: "line", "aria-label": name },
      h("div", { class: "cell" }, h("span", {}, name), h("small", {}, `${bytes(size)} so far`)),
      running ? badge("running") : button("Remove", { class: "small", onclick }),
    );
  };
  return card("Unfinished downloads", "Download one again to go on.", h("ul", { class: "rows" }, downloads.map(row)));
}
