// Downloads, quantizations and benchmarks: the list, and one job's result and log.

import { call, poll } from "../lib/api.js";
import { dialog } from "../lib/dialog.js";
import { h, render } from "../lib/dom.js";
import { bytes, duration, label, moment, percent, rate } from "../lib/format.js";
import { attempt, badge, bar, button, card, facts, placeholder, problem } from "../lib/widgets.js";

/**
 * @typedef {object} Job
 * @property {number} id
 * @property {{kind: string, model: string, bits?: number, name?: string}} request
 * @property {string} state
 * @property {{done: number, total: number} | null} progress
 * @property {any} result
 * @property {string | null} error
 * @property {number} created_at
 * @property {number | null} started_at
 * @property {number | null} ended_at
 * @property {string} [log]
 */

/** @param {Job} job */
function title({ request: { kind, model, bits, name } }) {
  if (kind === "quantize") return `Quantize ${model} to ${bits} bits${name ? `, as ${name}` : ""}`;
  return `${kind === "pull" ? "Download" : label(kind)} ${model}`;
}

/** A benchmark's figures. @type {(job: Job) => Array<[string, string]>} */
function figures({ result }) {
  /** @type {Array<{case: string, tokens_per_second: number}>} */
  const cases = result?.cases ?? [];
  return cases.map((it) => [label(it.case), `${rate(it.tokens_per_second)} tokens/s`]);
}

/** @param {Job} job */
export function progress({ progress, state, request }) {
  if (state !== "running" || !progress) return null;
  const { done, total } = progress;
  const text = request.kind === "pull" ? `${bytes(done)} of ${bytes(total)}` : percent(done, total);
  return h(
    "div",
    { class: "progress" },
    bar([{ name: "Done", color: "teal", value: done, text }], total),
    h("small", {}, text),
  );
}

/** @param {Job} listed */
function showLog(listed) {
  const [body, closed] = [h("div", { class: "job" }), new AbortController()];
  const box = dialog(title(listed), body);
  box.addEventListener("close", () => closed.abort());
  /** @type {() => Promise<Job>} */
  const fetchJob = () => call(`admin/jobs/${listed.id}`);
  poll(closed.signal, 1000, fetchJob, (job, error) => {
    if (!job) return render(body, placeholder(error));
    const result = typeof job.result === "string" ? job.result : job.result && JSON.stringify(job.result, null, 2);
    const text = (/** @type {string} */ name, /** @type {string} */ content) =>
      h("div", { key: name }, h("h3", {}, name), h("pre", { tabindex: 0 }, content));
    render(
      body,
      facts([["State", badge(job.state)], ...figures(job)]),
      progress(job),
      job.error && problem(job.error),
      text("Log", job.log || "It has written nothing."),
      result && text("Result", result),
    );
  });
}

/** @type {(jobs: Job[], refresh: () => unknown) => HTMLElement} */
export function jobsCard(jobs, refresh) {
  const row = (/** @type {Job} */ job) => {
    const { id, started_at: started, ended_at: ended } = job;
    const cancel = () => attempt(() => call(`admin/jobs/${id}/cancel`, {})).then(refresh);
    const took = started && ended && ended > started && `took ${duration(ended - started)}`;
    const remarks = [moment(job.created_at), took, job.error, ...figures(job).map((pair) => pair.join(": "))];
    return h(
      "li",
      { key: id, class: "line" },
      h(
        "div",
        { class: "cell" },
        h("span", {}, title(job)),
        h("small", {}, remarks.filter(Boolean).join(" · ")),
        progress(job),
      ),
      h(
        "div",
        { class: "actions" },
        badge(job.state),
        button("Log", { class: "small", onclick: () => showLog(job) }),
        ended === null && button("Cancel", { class: "small", onclick: cancel }),
      ),
    );
  };
  const none = h(
    "p",
    { class: "note" },
    "None yet. Downloads, quantizations and benchmarks show here with their logs.",
  );
  const clear = () => attempt(() => call("admin/jobs/clear", {})).then(refresh);
  const action = jobs.some((job) => job.ended_at !== null) && button("Clear ended", { class: "small", onclick: clear });
  return card("Jobs", action, jobs.length ? h("ul", { class: "rows" }, jobs.map(row)) : none);
}
