// What the pages offer to somebody who has no model to chat with: a few to download, each with its size and its fit.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { attempt, badge, button, card, problem } from "../lib/widgets.js";
import { progress } from "./jobs.js";

/** @import { Job } from "./jobs.js" */
/** @import { Model } from "./page.js" */
/** @typedef {{name: string, size: number, description: string, fits: boolean, placement: string}} Suggestion */
/** @typedef {{suggestions: Suggestion[], jobs: Job[]}} Offer */

/** @type {Record<string, string>} */
const PLACEMENTS = {
  gpu: "fits on the GPU",
  offloaded: "fits, partly in main memory",
  cpu: "fits, on the CPU",
  too_large: "too large for this machine",
};

/** @param {Model} model */
export const canChat = ({ task, fit, variant_of: original }) => task === "completion" && fit.fits && !original;

/** Null once there is a model to chat with. @type {(models: Model[]) => Promise<Offer | null>} */
export async function fetchOffer(models) {
  if (models.some(canChat)) return null;
  const [{ suggestions }, { jobs }] = await Promise.all([call("admin/suggestions"), call("admin/jobs")]);
  return { suggestions, jobs };
}

/** @type {(suggestion: Suggestion, jobs: Job[], refresh: () => unknown) => HTMLElement} */
function row({ name, size, description, fits, placement }, jobs, refresh) {
  const job = jobs.find(({ request }) => request.kind === "pull" && request.model === name);
  const running = job?.ended_at === null && job;
  const post = () =>
    running ? call(`admin/jobs/${running.id}/cancel`, {}) : call("admin/jobs", { kind: "pull", model: name });
  const onclick = () => attempt(post).then(refresh);
  return h(
    "li",
    { key: name, class: "line", "aria-label": name },
    h(
      "div",
      { class: "cell" },
      h("span", {}, name),
      h("small", {}, [description, bytes(size), PLACEMENTS[placement]].join(" · ")),
      running && progress(running),
      job?.error && problem(job.error),
    ),
    h(
      "div",
      { class: "actions" },
      running && badge(running.state),
      button(running ? "Cancel" : "Download", { key: "act", class: "small", onclick, disabled: !fits && !running }),
    ),
  );
}

/** @type {(offer: Offer, refresh: () => unknown) => HTMLElement} */
export const suggestionsCard = ({ suggestions, jobs }, refresh) =>
  card(
    "Start with a model",
    "",
    h(
      "p",
      { class: "note" },
      "There is no model to chat with yet. Download one of these",
      location.hash !== "#models" && [", or any other on the ", h("a", { href: "#models" }, "Models"), " page"],
      ".",
    ),
    h(
      "ul",
      { class: "rows" },
      suggestions.map((suggestion) => row(suggestion, jobs, refresh)),
    ),
  );
