// The LoRA adapters that the server has, each of which is asked for by its own name.

import { call } from "../lib/api.js";
import { field, formDialog, select, textInput } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { bytes, sum } from "../lib/format.js";
import { attempt, button, card, toast } from "../lib/widgets.js";

/** @typedef {{name: string, model: string, path: string, rank: number, memory: Record<string, number>}} Adapter */

/** @type {(models: string[], refresh: () => unknown) => void} */
function add(models, refresh) {
  const fields = [
    field("Name", textInput("name", { required: true }), "Requests give it as their model."),
    field("Folder or file", textInput("path", { required: true }), "The adapter's path on the server's machine."),
    field("Base model", select({ name: "model" }, [["", "The one that it names"], ...models.map((name) => [name])])),
  ];
  formDialog("Add an adapter", "Add", fields, ({ name, path, model }) =>
    call("admin/adapters/add", { name: name.trim(), path: path.trim(), model: model || null }).then(refresh),
  );
}

/** @type {(adapters: Adapter[], models: string[], refresh: () => unknown) => HTMLElement} */
export function adaptersCard(adapters, models, refresh) {
  const row = (/** @type {Adapter} */ { name, model, path, rank, memory }) => {
    const remove = () =>
      attempt(async () => {
        const { warning } = await call("admin/adapters/remove", { name });
        if (warning) toast(`Removed, but ${warning}.`, "bad");
      }).then(refresh);
    const remark = `on ${model} · rank ${rank} · ${bytes(sum(Object.values(memory)))}`;
    return h(
      "li",
      { key: name, class: "line" },
      h("div", { class: "cell" }, h("span", { title: path }, name), h("small", {}, remark)),
      button("Remove", { class: "small", onclick: remove }),
    );
  };
  const onclick = () => add(models, refresh);
  const none = h(
    "p",
    { class: "note" },
    "None. A LoRA adapter shares its model's memory, and answers under its own name.",
  );
  const action = button("Add", { class: "small", onclick, disabled: models.length === 0 }, "plus");
  return card("Adapters", action, adapters.length ? h("ul", { class: "rows" }, adapters.map(row)) : none);
}
