// Builds elements, and brings a part of the page up to date with new ones. A string is always text, never markup.

/** @typedef {Node | string | number | false | null | undefined | Children} Child */
/** @typedef {Array<Child>} Children */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Props */

/** @type {WeakMap<Node, Props>} */
const handlers = new WeakMap();

/**
 * An element. Functions among its props are handlers, and `key` says which element it is from one render to the next.
 * One with `data-painted` makes its own children: after each render, its `paint` is called with the element on the page.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Props} props
 * @param {Children} children
 */
export function h(tag, props = {}, ...children) {
  return fill(document.createElement(tag), props, children);
}

/**
 * The same for SVG.
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Props} props
 * @param {Children} children
 */
export function svg(tag, props, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), props, children);
}

/**
 * @template {HTMLElement | SVGElement} Made
 * @param {Made} element
 * @param {Props} props
 * @param {Children} children
 */
function fill(element, props, children) {
  const own = Object.fromEntries(Object.entries(props).filter(([, value]) => typeof value === "function"));
  handlers.set(Object.assign(element, own), own);
  for (const [name, value] of Object.entries(props)) {
    if (name in own || value === false || value === null || value === undefined) continue;
    // The policy refuses a style as an attribute, but not through the object model.
    if (name === "style") element.style.cssText = String(value);
    else element.setAttribute(name === "key" ? "data-key" : name, value === true ? "" : String(value));
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

/** @type {(child: Child) => Node[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child === false || child === null || child === undefined || child === "") return [];
  return [child instanceof Node ? child : document.createTextNode(String(child))];
}

/** @type {(node: Node) => string | null} */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/**
 * Makes `parent` hold `children`. Nodes that are there already stay, and with them focus, selection and typed text.
 * @param {Element} parent
 * @param {Children} children
 */
export function render(parent, ...children) {
  renderAfter(parent, 0, children);
}

/** The same, but leaves alone the first `kept` nodes. @type {(parent: Element, kept: number, children: Child) => void} */
export function renderAfter(parent, kept, children) {
  const restoreFocus = parent.contains(document.activeElement) ? rememberFocus() : null;
  reconcile(parent, nodes(children), kept);
  for (const element of parent.querySelectorAll("[data-painted]")) {
    /** @type {((element: Element) => void) | undefined} */ (handlers.get(element)?.paint)?.(element);
  }
  restoreFocus?.();
}

/**
 * What it returns puts a lost focus back where it is now, or else on the nearest thing around that which takes it.
 * A neighbouring control never gets it, for a second Enter would then act on the next row.
 */
export function rememberFocus() {
  /** @type {Element[]} */
  const path = [];
  for (let element = document.activeElement; element; element = element.parentElement) path.push(element);
  return () => {
    for (const element of path) {
      if (document.activeElement !== document.body) return;
      if (element instanceof HTMLElement) element.focus({ preventScroll: true });
    }
  };
}

/** @type {(parent: Element, wanted: Node[], start?: number) => void} */
function reconcile(parent, wanted, start = 0) {
  const [old, keys] = [[...parent.childNodes].slice(start), new Set(wanted.map(keyOf))];
  const keyed = new Map(old.map((node) => [keyOf(node), node]));
  const unkeyed = old.filter((node) => keyOf(node) === null).values();
  const kept = wanted.map((node) => {
    const match = keyOf(node) === null ? unkeyed.next().value : keyed.get(keyOf(node));
    if (match?.nodeName === node.nodeName) return update(match, node);
    match?.remove();
    return node;
  });
  for (const node of [...unkeyed, ...old.filter((node) => !keys.has(keyOf(node)))]) node.remove();
  /** @type {Node | null} */
  let next = parent.childNodes[start] ?? null;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @type {(old: Node, fresh: Node) => Node} */
function update(old, fresh) {
  if (!(fresh instanceof HTMLElement || fresh instanceof SVGElement)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return old;
  }
  const element = /** @type {typeof fresh} */ (old);
  // Whether a fold is open is the user's to say.
  for (const name of new Set([...element.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === element.getAttribute(name)) continue;
    if (name === "style") element.style.cssText = fresh.style.cssText;
    else if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  const dropped = Object.keys(handlers.get(element) ?? {}).map((name) => [name, null]);
  const own = handlers.get(fresh) ?? {};
  handlers.set(Object.assign(element, Object.fromEntries(dropped), own), own);
  if (!fresh.hasAttribute("data-painted")) reconcile(element, [...fresh.childNodes]);
  return element;
}
