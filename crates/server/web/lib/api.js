// Calls the server with the user's key. Paths are relative, so the pages also work below a proxy's prefix.

import { load, save } from "./storage.js";

/** @typedef {"online" | "offline" | "invalid_api_key" | "admin_key_required" | "loopback_only"} Link */

const REFUSALS = ["invalid_api_key", "admin_key_required", "loopback_only"];

let key = load("key", "", "sessionStorage") || load("key", "");

/** @type {(link: Link) => void} */
let onLink = () => {};

/** `listener` hears after each call whether the server answered and let the user in. @param {typeof onLink} listener */
export function watchLink(listener) {
  onLink = listener;
}

export const hasKey = () => key !== "";

/** The key lasts until the tab closes, unless it is to be remembered. @type {(key: string, remember: boolean) => void} */
export function setKey(given, remember) {
  key = given;
  save("key", key || null, "sessionStorage");
  save("key", (remember && key) || null);
}

/**
 * A GET, or with a body a POST. A refusal is thrown with the server's own words.
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
export async function send(path, body, signal) {
  const headers = new Headers(key ? { "x-api-key": key } : {});
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...request, headers, signal, cache: "no-store" }).catch((error) => {
    if (signal?.aborted) throw error;
    onLink("offline");
    throw new Error("The server does not answer.");
  });
  const error = response.ok ? null : (await response.json().catch(() => null))?.error;
  onLink(REFUSALS.includes(error?.code) ? error.code : "online");
  if (!response.ok) throw new Error(error?.message ?? `The server answered with status ${response.status}.`);
  return response;
}

/** @type {(path: string, body?: object) => Promise<any>} */
export const call = async (path, body) => (await send(path, body)).json();

/** A path's segment. */
export const segment = encodeURIComponent;

/**
 * Calls `fetchAll` again and again while the page is in view, and shows what it gives or why it failed.
 * @template Data
 * @param {AbortSignal} signal ends the polling
 * @param {number} period in milliseconds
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
    if (signal.aborted || (document.hidden && data)) return;
    const [fresh, error] = await fetchAll().then(
      (fresh) => [fresh, null],
      (error) => [data, error],
    );
    if (signal.aborted || turn !== latest) return;
    data = fresh;
    timer = setTimeout(refresh, period);
    show(data, error);
  };
  document.addEventListener("visibilitychange", refresh, { signal });
  show(null, null);
  refresh();
  return refresh;
}
