// What the browser keeps for these pages. A browser may refuse to keep anything, and the pages then work without.

/** It is part of every name, so another format starts afresh. */
const VERSION = 1;

/** @typedef {"localStorage" | "sessionStorage"} Place */

/**
 * @template Value
 * @param {string} name
 * @param {Value} fallback
 * @param {Place} place
 * @returns {Value}
 */
export function load(name, fallback, place = "localStorage") {
  try {
    return JSON.parse(window[place].getItem(`dalsegno.${VERSION}.${name}`) ?? "null") ?? fallback;
  } catch {
    return fallback;
  }
}

/**
 * Says whether the value was kept. `null` erases it.
 * @param {string} name
 * @param {unknown} value
 * @param {Place} place
 */
export function save(name, value, place = "localStorage") {
  try {
    if (value === null) window[place].removeItem(`dalsegno.${VERSION}.${name}`);
    else window[place].setItem(`dalsegno.${VERSION}.${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** The names of the lasting values that begin with `prefix`. @param {string} prefix */
export function names(prefix) {
  try {
    const start = `dalsegno.${VERSION}.`;
    const all = Object.keys(localStorage).filter((name) => name.startsWith(start + prefix));
    return all.map((name) => name.slice(start.length));
  } catch {
    return [];
  }
}
