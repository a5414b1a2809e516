// Getting, setting up and removing models.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { cpSync, existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { homedir, tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { eventually, start, startReciter } from "./harness.mjs";

const rowOf = ({ page }, name) => page.getByRole("listitem", { name, exact: true });

function write(path, content) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, content);
}

/** Fills in the open dialog by its labels, and submits it. */
async function submit(tab, verb, values = {}) {
  const box = tab.page.getByRole("dialog");
  for (const [label, value] of Object.entries(values)) {
    const field = box.locator("label", { has: tab.page.getByText(label, { exact: true }) }).locator("[name]");
    await ((await field.evaluate((it) => it.matches("select"))) ? field.selectOption(value) : field.fill(value));
  }
  await tab.press(verb, box);
}

const closed = ({ page }) => page.getByRole("dialog").waitFor({ state: "detached" });

/** A hub on which every repository is the model `counter`. Gives its address. */
async function startHub(run) {
  const folder = join(homedir(), "counter");
  const files = new Map(readdirSync(folder).map((name) => [name, readFileSync(join(folder, name))]));
  const siblings = [...files].map(([rfilename, data]) => {
    const lfs = { sha256: createHash("sha256").update(data).digest("hex") };
    return { rfilename, size: data.length, lfs };
  });
  const hub = createServer(({ url, headers }, response) => {
    if (url.startsWith("/api/")) return response.end(JSON.stringify({ sha: "a".repeat(40), siblings }));
    const data = files.get(url.split("/").at(-1));
    const [, first, last] = /(\d+)-(\d*)/.exec(headers.range ?? "") ?? [];
    if (!first) return response.end(data);
    const end = Math.min(Number(last || Infinity), data.length - 1);
    response.writeHead(206, { "content-range": `bytes ${first}-${end}/${data.length}` });
    response.end(data.subarray(Number(first), end + 1));
  });
  await once(hub.listen(0, "127.0.0.1"), "listening");
  run.after(() => hub.close().closeAllConnections());
  return `http://127.0.0.1:${hub.address().port}`;
}

test("with no model three pages offer some, and one that is downloaded answers", async (run) => {
  const env = { HF_ENDPOINT: await startHub(run) };
  const { server, open } = await start(run, { models: {}, options: ["--memory=2GiB"], env });
  const { suggestions } = await server.call("admin/suggestions");
  const tabs = [await open("dashboard"), await open("models"), await open("chat")];
  for (const tab of tabs) {
    const [small, large] = [rowOf(tab, suggestions[0].name), rowOf(tab, suggestions.at(-1).name)];
    await tab.see(/\d\sMiB · fits, on the CPU/, small);
    await tab.see(/\d\sGiB · too large/, large);
    assert.equal(await tab.button("Download", large).isDisabled(), true);
  }
  const [, models, chat] = tabs;
  await chat.press("Download", rowOf(chat, suggestions[0].name));
  await chat.ask("Hello");
  await chat.shows("Hello", "Reply 1.");
  for (const tab of tabs) await tab.region("Start with a model").waitFor({ state: "detached" });
  await models.see("in the hub cache");
  await models.press("Clear ended");
  await models.see("None yet", models.region("Jobs"));
});

test("settings, profiles and aliases that two tabs set are all in force after a crash", async (run) => {
  const { server, open } = await start(run);
  const [a, b] = [await open("models"), await open("models")];
  for (const tab of [a, b]) await tab.press("Settings", rowOf(tab, "counter"));
  await submit(a, "Save", { Context: "1" });
  await a.see(/context.*64/, a.page.getByRole("dialog").getByRole("alert"));
  assert.equal(await a.page.evaluate(() => document.activeElement.name), "context");
  await submit(a, "Save", { Context: "1k", "Idle time-out": "5m", "Top k": "3", "Stop at": "END\n\\n\\n" });
  await a.see("Saved.");
  await submit(b, "Save", { Temperature: "0.5", "System message": "Be <brief>.\nVery." });
  await closed(b);

  await a.press("Add", a.region("Profiles"));
  await submit(a, "Save", { Name: "exact", Seed: "7", "Stop at": "X" });
  await a.press("Change", rowOf(a, "exact"));
  await submit(a, "Save", { "Stop at": "" });
  await b.see(/^seed 7$/, rowOf(b, "exact"));
  await b.press("Add", b.region("Aliases"));
  await submit(b, "Save", { Name: "mine", Profile: "exact" });
  await closed(b);

  await server.stop();
  await server.start();
  const [{ settings }] = (await server.call("admin/models")).models;
  const { context, idle_timeout: idle, stop, system, defaults } = settings;
  assert.deepEqual(
    [context, idle, stop, system, defaults.top_k, defaults.temperature],
    [1024, 300, ["END", "\n\n"], "Be <brief>.\nVery.", 3, 0.5],
  );
  await a.page.reload();
  await a.see("for counter:exact", rowOf(a, "mine"));
  await a.press("Remove", rowOf(a, "exact"));
  await submit(a, "Remove");
  await a.see("mine", a.page.getByRole("dialog").getByRole("alert"));
  await a.press("Cancel");
  await a.press("Remove", rowOf(a, "mine"));
  await b.see("None.", b.region("Aliases"));
});

test("only our own files are removed, and only after a confirmation", async (run) => {
  const library = mkdtempSync(join(tmpdir(), "ollama-"));
  write(join(library, "manifests/registry.ollama.ai/library/cut/latest"), '{"layers": [');
  const env = { HF_HUB_OFFLINE: "1", DALSEGNO_LIBRARIES: "true", OLLAMA_MODELS: library };
  const { server, open } = await start(run, { env });
  const [copy, partial] = [join(server.home, "models/copy"), join(server.home, "hub/models--a--b/blobs/0.incomplete")];
  cpSync(join(homedir(), "counter"), copy, { recursive: true });
  write(partial, "x".repeat(2048));
  const [tab, chat] = [await open("models"), await open()];
  await chat.picker.selectOption("copy");
  await chat.ask("Hello");

  const damaged = tab.page.getByRole("listitem", { name: "cut" });
  await tab.see("in Ollama's library", damaged);
  await tab.see("manifest", damaged.getByRole("alert"));
  assert.equal(await damaged.getByRole("button").count(), 0);
  assert.equal(await tab.button("Remove", rowOf(tab, "counter")).isDisabled(), true);

  for (const [name, path] of Object.entries({ copy, "a/b": partial })) {
    await tab.press("Remove", rowOf(tab, name));
    await tab.press("Cancel");
    await closed(tab);
    assert.equal(existsSync(path), true);
    await tab.press("Remove", rowOf(tab, name));
    await submit(tab, "Remove");
    await tab.see(`Removed ${name}`);
    await closed(tab);
    assert.deepEqual([existsSync(path), await rowOf(tab, name).count()], [false, 0]);
    await eventually(() => tab.page.evaluate(() => document.activeElement !== document.body), true);
  }

  await chat.page.reload();
  await chat.see("copy, is not available");
  assert.equal(await chat.button("Send").isDisabled(), true);
  await chat.picker.selectOption("counter");
  assert.equal((await chat.ask("On")).postDataJSON().model, "counter");
});

test("a busy model says that it will unload, and an adapter finds its own base", async (run) => {
  const { server, open } = await startReciter(run);
  server.call("v1/completions", { prompt: "Go", max_tokens: 500_000, ignore_eos: true }).catch(() => {});
  const tab = await open("models");
  await tab.see("1 stream");
  await tab.press("Unload");
  await tab.see("unloads once its replies have ended");

  await tab.press("Add", tab.region("Adapters"));
  await submit(tab, "Add", { Name: " ", "Folder or file": join(homedir(), "adapter") });
  await tab.see("name", tab.page.getByRole("dialog").getByRole("alert"));
  const [request] = await Promise.all([
    tab.page.waitForRequest("**/adapters/add"),
    submit(tab, "Add", { Name: "tuned" }),
  ]);
  assert.equal(request.postDataJSON().model, null);
  await tab.see("on reciter", tab.region("Adapters"));
});
