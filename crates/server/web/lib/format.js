// Numbers as people read them.

/** What stands for a figure that there is none of. */
export const NONE = "–";

/** @param {number} value */
export const count = (value) => Math.round(value).toLocaleString("en");

/** 950, 12.3K, 4.5M. @param {number} value */
export const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });

/** @param {number} value tokens a second */
export const rate = (value) => (value > 0 && value < 100 ? value.toFixed(1) : count(value));

/** @type {(amount: number, noun: string) => string} */
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @type {(part: number, whole: number) => string} */
export const percent = (part, whole) => (whole > 0 ? `${Math.floor((100 * part) / whole)}%` : NONE);

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 100 ? 1 : 0)}\u00a0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)}\u00a0ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)}\u00a0s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${count(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

/** @param {number} seconds since 1970 */
export const date = (seconds) => new Date(seconds * 1000).toLocaleDateString(undefined, { dateStyle: "medium" });

/** The time of day, or the date if that is not today. @param {number} seconds since 1970 */
export function moment(seconds) {
  return date(seconds) === date(Date.now() / 1000) ? new Date(seconds * 1000).toLocaleTimeString() : date(seconds);
}

/** `queue_full` as `Queue full`. @param {string} name */
export const label = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);
