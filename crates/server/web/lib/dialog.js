// Modal dialogs and the fields of their forms.

import { h, render } from "./dom.js";
import { button, iconButton, problem } from "./widgets.js";

/** @import { Child, Children, Props } from "./dom.js" */
/** @typedef {Record<string, string>} Values */

/** Shows a dialog, which is removed once it closes. @type {(title: string, ...body: Children) => HTMLDialogElement} */
export function dialog(title, ...body) {
  const head = h("header", {}, h("h2", {}, title), iconButton("close", "Close", { onclick: () => box.close() }));
  /** @type {HTMLDialogElement} */
  const box = h("dialog", { "aria-label": title, closedby: "any", onclose: () => box.remove() }, head, body);
  document.body.append(box);
  box.showModal();
  /** @type {HTMLElement | null} */ (box.querySelector("input, select, textarea"))?.focus();
  return box;
}

/**
 * A dialog with a form. It stays open, with the reason, if `submit` fails.
 * @param {string} title
 * @param {string} verb on its button
 * @param {Child} fields
 * @param {(values: Values) => unknown} submit
 */
export function formDialog(title, verb, fields, submit) {
  const failure = h("div");
  const onsubmit = async (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    try {
      await submit(/** @type {Values} */ (Object.fromEntries(new FormData(form))));
      box.close();
    } catch (error) {
      render(failure, problem(/** @type {Error} */ (error).message));
    }
    form.ariaBusy = "false";
  };
  const buttons = [
    button("Cancel", { onclick: () => box.close() }),
    button(verb, { type: "submit", class: "primary" }),
  ];
  const form = h("form", { onsubmit }, h("div", { class: "fields" }, fields), failure, h("footer", {}, buttons));
  const box = dialog(title, form);
}

/** @type {(text: string, control: HTMLElement, hint?: string) => HTMLElement} */
export function field(text, control, hint) {
  const isWide = control.matches("textarea, input:not([type=number]), select[name=model]");
  return h(
    "label",
    { class: `field ${isWide ? "wide" : ""}` },
    h("span", {}, text),
    control,
    hint && h("small", {}, hint),
  );
}

/** @type {(name: string, props?: Props) => HTMLInputElement} */
export const textInput = (name, props) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...props });

/** @type {(name: string, value: number | null | undefined, props?: Props) => HTMLInputElement} */
export const numberInput = (name, value, props) =>
  h("input", { type: "number", name, value, min: 1, placeholder: "Default", ...props });

/** Each choice is its value and its text. @type {(props: Props, choices: string[][], value?: string) => HTMLElement} */
export const select = (props, choices, value) =>
  h(
    "select",
    props,
    choices.map(([own, text = own]) => h("option", { key: own, value: own, selected: own === value }, text)),
  );

/** @type {(text: string, hint: string, props: Props) => HTMLElement} */
export const checkbox = (text, hint, props) =>
  h(
    "label",
    { class: "check wide" },
    h("input", { type: "checkbox", ...props }),
    h("span", {}, text, h("small", {}, hint)),
  );

/** The numbers among `values`, with null for an empty field. @type {(values: Values, names: string[]) => Record<string, number | null>} */
export const numbers = (values, names) =>
  Object.fromEntries(names.map((name) => [name, values[name] ? Number(values[name]) : null]));
