// Aliases and profiles: further names for a model, and settings that any model takes as `MODEL:PROFILE`.

import { call } from "../lib/api.js";
import { confirmRemoval, field, formDialog, select, textInput } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { attempt, button, card, toast } from "../lib/widgets.js";
import { contextField, isSet, loadingFields, readChanges, replyFields } from "./preset.js";

/** @import { Preset } from "./preset.js" */
/** @typedef {{aliases: Record<string, string>, profiles: Record<string, Preset>}} Names */

/** Of a value in a profile's row. */
const MAX_SHOWN_CHARACTERS = 60;

/** @type {(name: string, remark: string, change: () => unknown, remove: () => unknown) => HTMLElement} */
const row = (name, remark, change, remove) =>
  h(
    "li",
    { key: name, class: "line", "aria-label": name },
    h("div", { class: "cell" }, h("span", {}, name), h("small", {}, remark)),
    h(
      "div",
      { class: "actions" },
      button("Change", { class: "small", onclick: change }),
      button("Remove", { class: "small", onclick: remove }),
    ),
  );

/** @type {(title: string, add: () => void, rows: HTMLElement[], none: string) => HTMLElement} */
const listCard = (title, add, rows, none) =>
  card(
    title,
    button("Add", { class: "small", onclick: add }, "plus"),
    rows.length ? h("ul", { class: "rows" }, rows) : h("p", { class: "note" }, none),
  );

/** The route would silently change the one that has the name. @type {(typed: string, taken: object) => string} */
function newName(typed, taken) {
  const name = typed.trim();
  if (Object.hasOwn(taken, name)) throw new Error(`${name} exists already. Change it, or take another name.`);
  return name;
}

/** @type {(names: Names, models: string[], refresh: () => unknown, name?: string) => void} */
function editAlias({ aliases, profiles }, models, refresh, name) {
  const target = name ? aliases[name] : models[0];
  const profile = models.includes(target) ? undefined : Object.keys(profiles).find((it) => target.endsWith(`:${it}`));
  const model = profile ? target.slice(0, -profile.length - 1) : target;
  const choices = (/** @type {string[]} */ names) => [...new Set(names)].map((it) => [it]);
  const fields = [
    !name && field("Name", textInput("name", { required: true }), "Requests give it as their model."),
    field("Stands for", select({ name: "model" }, choices([...models, model]), model)),
    field("Profile", select({ name: "profile" }, [["", "None"], ...choices(Object.keys(profiles))], profile)),
  ];
  formDialog(name ? `Alias ${name}` : "Add an alias", "Save", fields, async (values) => {
    const model = values.profile ? `${values.model}:${values.profile}` : values.model;
    await call("admin/aliases/set", { name: name ?? newName(values.name, aliases), model });
    toast("Saved.");
    refresh();
  });
}

/** @type {(names: Names, models: string[], refresh: () => unknown) => HTMLElement} */
export function aliasesCard(names, models, refresh) {
  const edit = (/** @type {string | undefined} */ name) => editAlias(names, models, refresh, name);
  const remove = (/** @type {string} */ name) => attempt(() => call("admin/aliases/remove", { name })).then(refresh);
  const rows = Object.entries(names.aliases).map(([name, target]) =>
    row(
      name,
      `for ${target}`,
      () => edit(name),
      () => remove(name),
    ),
  );
  const add = () => (models.length > 0 ? edit(undefined) : toast("An alias needs a model to stand for.", "bad"));
  return listCard("Aliases", add, rows, "None. An alias is a further name for a model, with or without a profile.");
}

/** @type {(profiles: Names["profiles"], refresh: () => unknown, name?: string) => void} */
function editProfile(profiles, refresh, name) {
  const now = name ? profiles[name] : {};
  const fields = [
    !name && field("Name", textInput("name", { required: true }), "Requests give MODEL:NAME as their model."),
    replyFields(now),
    h("h3", { class: "wide" }, "These load a further copy of the model"),
    contextField(now),
    loadingFields(now),
  ];
  formDialog(name ? `Profile ${name}` : "Add a profile", "Save", fields, async ({ name: typed, ...values }) => {
    await call("admin/profiles/set", { name: name ?? newName(typed, profiles), settings: readChanges(now, values) });
    toast("Saved.");
    refresh();
  });
}

/** @param {Preset} preset */
function summary(preset) {
  const cut = (/** @type {string} */ text) =>
    text.length > MAX_SHOWN_CHARACTERS ? `${text.slice(0, MAX_SHOWN_CHARACTERS)}…` : text;
  const set = Object.entries(preset).filter(([, value]) => isSet(value));
  return set.map(([key, value]) => `${key} ${cut(JSON.stringify(value))}`).join(" · ") || "Nothing is set.";
}

/** @type {(names: Names, refresh: () => unknown) => HTMLElement} */
export function profilesCard({ profiles }, refresh) {
  const remove = (/** @type {string} */ name) =>
    confirmRemoval(name, ["The profile and all that it sets go from settings.toml."], () =>
      call("admin/profiles/remove", { name }).then(refresh),
    );
  const rows = Object.entries(profiles).map(([name, preset]) =>
    row(
      name,
      summary(preset),
      () => editProfile(profiles, refresh, name),
      () => remove(name),
    ),
  );
  const none = "None. A profile is a system message and other settings that any model takes, as MODEL:PROFILE.";
  return listCard("Profiles", () => editProfile(profiles, refresh), rows, none);
}
