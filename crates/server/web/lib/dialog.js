// Modal dialogs and the fields of their forms.

import { Refusal } from "./api.js";
import { h, rememberFocus, render } from "./dom.js";
import { load, save } from "./storage.js";
import { button, iconButton, problem } from "./widgets.js";

/** @import { Child, Children, Props } from "./dom.js" */
/** @typedef {Record<string, string>} Values */

/** @type {(box: HTMLElement, event: MouseEvent) => boolean} */
function isBeside(box, { target, clientX: x, clientY: y }) {
  const { left, right, top, bottom } = box.getBoundingClientRect();
  return target === box && (x < left || x > right || y < top || y > bottom);
}

/** The fields in which the user has changed something. @param {HTMLElement} box */
function typedFields(box) {
  /** @type {Array<HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement>} */
  const fields = [...box.querySelectorAll(/** @type {"input"} */ ("form [name]"))];
  /** @param {HTMLSelectElement} select */
  const usual = ({ options }) => ([...options].find((option) => option.defaultSelected) ?? options[0])?.value;
  return fields.filter((it) => it.value !== (it instanceof HTMLSelectElement ? usual(it) : it.defaultValue));
}

/**
 * Shows a dialog, which is removed once it closes. A click beside it closes it, unless something was typed into it.
 * @type {(title: string, ...body: Children) => HTMLDialogElement}
 */
export function dialog(title, ...body) {
  const head = h("header", {}, h("h2", {}, title), iconButton("close", "Close", { onclick: () => box.close() }));
  const restoreFocus = rememberFocus();
  // Selecting text ends in a click too, wherever the pointer has got to.
  let wasPressedBeside = false;
  const props = {
    "aria-label": title,
    onpointerdown: (/** @type {MouseEvent} */ event) => {
      wasPressedBeside = isBeside(box, event);
    },
    onclick: (/** @type {MouseEvent} */ event) => {
      if (wasPressedBeside && isBeside(box, event) && typedFields(box).length === 0) box.close();
    },
    onclose: () => {
      box.remove();
      restoreFocus();
    },
  };
  /** @type {HTMLDialogElement} */
  const box = h("dialog", props, head, body);
  document.body.append(box);
  box.showModal();
  /** @type {HTMLElement | null} */ (box.querySelector("input, select, textarea"))?.focus();
  return box;
}

/**
 * A dialog with a form. It stays open, with the reason, if `submit` fails. What is typed is there again the next time,
 * also after a reload, until it is submitted or the user presses Cancel.
 * @param {string} title
 * @param {string} verb on its button
 * @param {Child} fields
 * @param {(values: Values) => unknown} submit
 */
export function formDialog(title, verb, fields, submit) {
  const [failure, draft] = [h("div"), `form.${title}`];
  const oninput = () => {
    const typed = typedFields(box).map(({ name, value }) => [name, value]);
    save(draft, typed.length > 0 ? typed : null, "sessionStorage");
  };
  const finish = () => {
    save(draft, null, "sessionStorage");
    box.close();
  };
  const onsubmit = async (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    try {
      await submit(/** @type {Values} */ (Object.fromEntries(new FormData(form))));
      finish();
    } catch (error) {
      render(failure, problem(/** @type {Error} */ (error).message));
      const culprit = error instanceof Refusal && form.elements.namedItem(error.param?.split(".").at(-1) ?? "");
      if (culprit instanceof HTMLElement) culprit.focus({ preventScroll: true });
      failure.scrollIntoView({ block: "nearest" });
    }
    form.ariaBusy = "false";
  };
  const buttons = [button("Cancel", { onclick: finish }), button(verb, { type: "submit", class: "primary" })];
  const form = h(
    "form",
    { onsubmit, oninput },
    h("div", { class: "fields" }, fields),
    failure,
    h("footer", {}, buttons),
  );
  const box = dialog(title, form);
  const typed = load(draft, /** @type {string[][]} */ ([]), "sessionStorage");
  for (const [name, value] of typed) Object.assign(form.elements.namedItem(name) ?? {}, { value });
  if (typed.length > 0) render(failure, h("p", { class: "note" }, "This has what you typed before. Cancel drops it."));
}

/** Asks first, and says what will happen. @type {(name: string, effects: string[], remove: () => unknown) => void} */
export function confirmRemoval(name, effects, remove) {
  const lines = effects.map((text) => h("p", { class: "wide" }, text));
  formDialog(`Remove ${name}?`, "Remove", lines, remove);
}

/** @type {(text: string, control: HTMLElement, hint?: string) => HTMLElement} */
export function field(text, control, hint) {
  const isWide = control.matches("textarea, input:not([type=number], .short), select[name=model]");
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
