// Calls the server with the user's key. Paths are relative, so the pages also work below a proxy's prefix.

import { load, save, watchStorage } from "./storage.js";

/** @typedef {"online" | "offline" | "invalid_api_key" | "admin_key_required" | "loopback_only"} Link */

const REFUSALS = ["invalid_api_key", "admin_key_required", "loopback_only"];

/** This tab's own, or else the one that the browser remembers. */
const key = () => load("key", "", "sessionStorage") || load("key", "");
const forgetting = new BroadcastChannel("dalsegno.forget-key");

/** An answer with a status that is not a success, in the server's own words. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} [message]
   * @param {string} [param] the field at fault
   */
  constructor(status, message, param) {
    super(message ?? `The server answered with status ${status}.`);
    this.status = status;
    this.param = param;
  }
}

/** @type {(link: Link) => void} */
let onLink = () => {};

/** `listener` hears after each call whether the server answered and let the user in. @param {typeof onLink} listener */
export function watchLink(listener) {
  onLink = listener;
}

export const hasKey = () => key() !== "";

/** The key lasts until the tab closes, unless it is to be remembered. @type {(key: string, remember: boolean) => void} */
export function setKey(given, remember) {
  save("key", remember ? null : given, "sessionStorage");
  if (remember) save("key", given);
}

/** In every tab. */
export function forgetKey() {
  save("key", null);
  save("key", null, "sessionStorage");
  forgetting.postMessage(null);
}

/** `listener` hears when another tab has remembered or forgotten the key. @param {() => void} listener */
export function watchKey(listener) {
  const follow = () => {
    save("key", null, "sessionStorage");
    listener();
  };
  forgetting.onmessage = follow;
  watchStorage("key", follow);
}

/**
 * By default a GET, or with a body a POST.
 * @param {string} path
 * @param {{method?: string, body?: object, headers?: Record<string, string>, signal?: AbortSignal}} options
 */
export async function send(path, { body, method = body ? "POST" : "GET", headers: own, signal }) {
  const headers = { ...own, ...(hasKey() && { "x-api-key": key() }) };
  const request = { method, body: JSON.stringify(body) };
  const response = await fetch(path, { ...request, headers, signal, cache: "no-store" }).catch((error) => {
    if (signal?.aborted) throw error;
    onLink("offline");
    throw new Error("The server does not answer.");
  });
  const error = response.ok ? null : (await response.json().catch(() => null))?.error;
  onLink(REFUSALS.includes(error?.code) ? error.code : "online");
  if (!response.ok) throw new Refusal(response.status, error?.message, error?.param);
  return response;
}

/** @type {(path: string, body?: object) => Promise<any>} */
export const call = async (path, body) => (await send(path, { body })).json();

/** @param {string} path */
export const remove = (path) => send(path, { method: "DELETE" });

/** A path's segment. */
export const segment = encodeURIComponent;

/**
 * Calls `fetchAll` again and again while the page is in view, and shows what it gives or why it failed.
 * @template Data
 * @param {AbortSignal} signal ends the polling
 * @param {number | ((data: Data | null) => number)} period in milliseconds
 * @param {() => Promise<Data>} fetchAll
 * @param {(data: Data | null, error: Error | null) => void} show gets the last data that came
 * @returns {() => Promise<void>} polls at once
 */
export function poll(signal, period, fetchAll, show) {
  /** @type {Data | null} */
  let data = null;
  let [timer, latest] = [0, 0];
  const refresh = async () => {
    const turn = ++latest;
    clearTimeout(timer);
    if (signal.aborted || (document.hidden && turn > 1)) return;
    const [fresh, error] = await fetchAll().then(
      (fresh) => [fresh, null],
      (error) => [data, error],
    );
    if (signal.aborted || turn !== latest) return;
    data = fresh;
    timer = setTimeout(refresh, typeof period === "number" ? period : period(data));
    show(data, error);
  };
  document.addEventListener("visibilitychange", refresh, { signal });
  show(null, null);
  refresh();
  return refresh;
}
