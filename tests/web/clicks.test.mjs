// A double click acts once, though the first click has changed what is under the pointer.

import assert from "node:assert/strict";
import { homedir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, start, startReciter } from "./harness.mjs";

/** Clicks `control`, and the same spot again once the page has `changed`. Gives the paths that were posted to. */
async function doubleClick({ page }, control, changed) {
  const posts = [];
  page.on("request", (request) => request.method() === "POST" && posts.push(new URL(request.url()).pathname));
  await control.hover();
  for (const clickCount of [1, 2]) {
    await page.mouse.down({ clickCount });
    await page.mouse.up({ clickCount });
    if (clickCount === 1) await changed();
  }
  // Whatever the second click sent has gone out before this.
  await page.evaluate(() => fetch("health"));
  return posts;
}

const hasFocusIn = ({ page }) => page.evaluate(() => document.activeElement.ariaLabel);

test("a double click on Cancel spares the next request", async (run) => {
  const { server, open } = await startReciter(run);
  const body = { prompt: "Go", max_tokens: 500_000, ignore_eos: true };
  for (const _ of [1, 2]) server.call("v1/completions", body).catch(() => {});
  const tab = await open("requests");
  const cancel = tab.button("Cancel");
  await eventually(() => cancel.count(), 2);
  const posts = await doubleClick(tab, cancel.first(), () => eventually(() => cancel.count(), 1));
  assert.equal(posts.length, 1);
  assert.equal(await hasFocusIn(tab), "Running");
});

test("a double click on Remove spares the next adapter", async (run) => {
  const { server, open } = await start(run);
  const path = join(homedir(), "adapter");
  for (const name of ["a", "b", "c"]) await server.call("admin/adapters/add", { name, path, model: "counter" });
  const tab = await open("models");
  await tab.page.setViewportSize({ width: 1280, height: 1600 });
  const remove = tab.button("Remove", tab.region("Adapters"));
  const posts = await doubleClick(tab, remove.first(), () => eventually(() => remove.count(), 2));
  assert.deepEqual(posts, ["/admin/adapters/remove"]);
  assert.equal(await hasFocusIn(tab), "Adapters");
});

test("a double click on Unload does not load again, and a later click does", async (run) => {
  const { server, open } = await start(run);
  await server.call("admin/models/load", { model: "counter" });
  const tab = await open("models");
  const posts = await doubleClick(tab, tab.button("Unload"), () => tab.button("Load").waitFor());
  assert.deepEqual(posts, ["/admin/models/unload"]);
  await tab.button("Load").click({ delay: 500 });
  await tab.button("Unload").waitFor();
});

test("a double click on Send does not stop the reply", async (run) => {
  const { context, open } = await start(run);
  const tab = await open();
  const held = new Promise((resolve) => context.route("**/chat/completions", resolve));
  await tab.picker.waitFor();
  await tab.composer.fill("Hello");
  await doubleClick(tab, tab.button("Send"), () => tab.button("Stop").waitFor());
  await (await held).continue();
  await tab.shows("Hello", "Reply 1.");
});

test("a double click leaves open the dialog that it opened, and still selects a word", async (run) => {
  const tab = await (await start(run)).open();
  const box = tab.page.getByRole("dialog");
  await doubleClick(tab, tab.button("Sampling"), () => box.waitFor());
  assert.equal(await box.isVisible(), true);
  await box.getByRole("heading").dblclick({ position: { x: 10, y: 10 } });
  assert.equal(await tab.page.evaluate(() => getSelection().toString()), "Sampling");
});
