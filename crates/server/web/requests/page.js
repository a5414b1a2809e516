// Running and recent requests, each with its progress, its timings and what the cache did for it.

import { call, poll, segment } from "../lib/api.js";
import { h, render } from "../lib/dom.js";
import { count, duration, label, moment, NONE, percent, plural, rate } from "../lib/format.js";
import {
  attempt,
  badge,
  bar,
  button,
  card,
  empty,
  facts,
  iconButton,
  legend,
  pageHead,
  placeholder,
  problem,
} from "../lib/widgets.js";
import { explain, verdict } from "./miss.js";

/** @type {Record<string, string>} */
const TIERS = { device: "memory", host: "main memory" };

/** @import { Child } from "../lib/dom.js" */
/**
 * @typedef {Record<"id" | "route" | "state", string> &
 *   Record<"client" | "model" | "error" | "error_message", string | null> &
 *   Record<`${"prompt" | "prefilled" | "cached" | "completion" | "drafted" | "accepted"}_tokens`, number> &
 *   Record<`${"wait" | "prompt" | "completion"}_seconds` | "seconds" | "started_at" | "choices", number> &
 *   {first_token_seconds: number | null, tiers: Record<string, number>, cache: import("./miss.js").Miss | null}
 * } Request
 */
/** @typedef {{running: Request[], unlisted: number, recent: Request[]}} Requests */

/** The ids of the requests whose details are shown. @type {Set<string>} */
const opened = new Set();

/** @type {(name: string, figure: Child, remark: Child) => HTMLElement} */
const cell = (name, figure, remark) =>
  h("div", { class: `cell ${name}` }, h("span", {}, figure), h("small", {}, remark));

/** @param {Request} request */
function promptCell({ prompt_tokens: whole, cached_tokens: cached, prefilled_tokens: read, cache, state }) {
  const parts = [
    { name: "Cached", color: "teal", value: cached },
    { name: "Computed", color: "blue", value: read - cached },
  ].map((part) => ({ ...part, text: plural(part.value, "token") }));
  const size = state === "prefill" ? `${count(read)} of ${count(whole)} read` : `${count(whole)} in`;
  const remark = [`${percent(cached, whole)} cached`, verdict(cache)].filter(Boolean).join(" · ");
  return whole ? cell("prompt", [h("span", {}, size), bar(parts, whole)], remark) : cell("prompt", NONE, "");
}

/** Why the cache has nothing to say of a request. @param {Request} request */
function whyUncached({ state, choices, prefilled_tokens: read }) {
  if (state === "starting" || state === "queued") return "It has not left the queue yet.";
  if (state === "completed" && choices === 0) return "Embeddings and rankings do not use the cache.";
  if (read > 0) return "It opted out of the cache, or the cache is off.";
  return state === "failed" || state === "cancelled" ? "It ended before its prompt was read." : "Nothing is read yet.";
}

/** @param {Request} request */
function details(request) {
  const times = [
    { name: "Waiting", color: "amber", value: request.wait_seconds },
    { name: "Prefill", color: "blue", value: request.prompt_seconds },
    { name: "Decode", color: "teal", value: request.completion_seconds },
  ].map((part) => ({ ...part, text: duration(part.value) }));
  const tiers = Object.entries(request.tiers).filter(([, tokens]) => tokens > 0);
  const { drafted_tokens: drafted, accepted_tokens: accepted } = request;
  return h(
    "div",
    { class: "details", key: "details" },
    h(
      "div",
      {},
      request.error_message && [h("h3", {}, "Error"), problem(request.error_message)],
      h("h3", {}, "Cache"),
      request.cache ? explain(request.cache, request.cached_tokens) : h("p", {}, whyUncached(request)),
    ),
    h("div", {}, h("h3", {}, "Time"), bar(times, request.seconds), legend(times)),
    facts([
      ["Id", h("code", {}, request.id)],
      ["Client", request.client ?? NONE],
      [
        "Cached tokens",
        tiers.map(([tier, tokens]) => `${count(tokens)} from ${TIERS[tier] ?? tier}`).join(", ") || NONE,
      ],
      ["Drafts", drafted ? `${count(accepted)} of ${count(drafted)} accepted` : NONE],
    ]),
  );
}

/** @type {(request: Request, isRunning: boolean, refresh: () => unknown) => HTMLElement} */
function row(request, isRunning, refresh) {
  const { id, completion_tokens: tokens, completion_seconds: seconds, first_token_seconds: first } = request;
  const toggle = () => {
    if (!opened.delete(id)) opened.add(id);
    refresh();
  };
  const cancel = () => attempt(() => call(`requests/${segment(id)}/cancel`, {})).then(refresh);
  const onclick = (/** @type {{target: Element}} */ { target }) => target.closest("button") || toggle();
  const summary = h(
    "div",
    { class: "summary", onclick },
    iconButton("chevron", "Details", { onclick: toggle, "aria-expanded": String(opened.has(id)) }),
    cell("what", request.model ?? "No model", `${moment(request.started_at)} · ${request.route}`),
    request.error ? cell("prompt", label(request.error), "") : promptCell(request),
    cell("reply", `${count(tokens)} out`, seconds > 0 && `${rate((tokens - request.choices) / seconds)} tokens/s`),
    cell("time", duration(request.seconds), first !== null && `first token ${duration(first)}`),
    h(
      "div",
      { class: "state" },
      badge(request.state),
      isRunning && button("Cancel", { class: "small", onclick: cancel }),
    ),
  );
  return h("li", { key: id }, summary, opened.has(id) && details(request));
}

/** @type {(root: HTMLElement, signal: AbortSignal) => void} */
export function mount(root, signal) {
  opened.clear();
  /** The rows on the page. @type {{running: Request[], recent: Request[]}} */
  let shown = { running: [], recent: [] };
  const showNewer = () => {
    opened.clear();
    refresh();
  };
  /** @type {() => Promise<Requests>} */
  const fetchAll = () => call("admin/requests");
  const refresh = poll(signal, 700, fetchAll, (data, error) => {
    const head = pageHead("Requests", "Open one to see its timings, and where its prompt left the cache.");
    if (!data) return render(root, head, placeholder(error));
    const latest = new Map([...data.running, ...data.recent].map((request) => [request.id, request]));
    const updated = (/** @type {Request[]} */ requests) => requests.map((it) => latest.get(it.id) ?? it);
    // While a row is open the rows keep their places, or new ones would push it out of view.
    shown = opened.size > 0 ? { running: updated(shown.running), recent: updated(shown.recent) } : data;
    const [{ running, recent }, { unlisted }] = [shown, data];
    const newer = latest.size - [...running, ...recent].filter(({ id }) => latest.has(id)).length;
    const list = (/** @type {Request[]} */ requests) =>
      h(
        "ul",
        { class: "rows" },
        requests.map((request) => row(request, data.running.includes(request), refresh)),
      );
    const more = newer > 0 && button(`Show ${count(newer)} newer`, { class: "small newer", onclick: showNewer });
    const idle = h("p", { class: "note" }, more ? "New requests wait while one is open." : "Nothing is running.");
    const advice = ["Requests of every client show here. Try ", h("a", { href: "#chat" }, "the chat"), "."];
    render(
      root,
      head,
      more,
      card("Running", unlisted > 0 && `and ${count(unlisted)} more`, running.length ? list(running) : idle),
      card("Recent", "", recent.length ? list(recent) : empty("requests", "No request has ended yet", advice)),
    );
  });
}
