// Starts the binary and the browser. `tests/web/run` has put the binary and the models in the home folder.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, symlinkSync } from "node:fs";
import { createRequire } from "node:module";
import { homedir, networkInterfaces, tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";

if (Object.keys(networkInterfaces()).join() !== "lo") {
  throw new Error("the browser runs only in a network namespace with just loopback: use tests/web/run");
}

/** Only a fault waits this long. */
const PATIENCE = 90_000;

/** A name that would be an element, were it taken as markup. */
export const MODEL = "<img src=x onerror=alert(1)>";

const { chromium } = createRequire(import.meta.url)("playwright-core");
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
after(() => browser.close());

/** Waits until `read` gives what is expected. */
export async function eventually(read, expected) {
  const deadline = Date.now() + PATIENCE;
  while (!isDeepStrictEqual(await read(), expected) && Date.now() < deadline) await sleep(50);
  assert.deepEqual(await read(), expected);
}

/** A server that has not loaded its models. It can be stopped, and started again at the same address. */
async function serve(models, options, variables) {
  const [home, folder] = [0, 1].map(() => mkdtempSync(join(tmpdir(), "server-")));
  for (const [name, source] of Object.entries(models)) symlinkSync(join(homedir(), source), join(folder, name));
  const env = {
    DALSEGNO_HOME: home,
    HF_HOME: home,
    DALSEGNO_LIBRARIES: "false",
    DALSEGNO_DEVICE: "cpu",
    DALSEGNO_THREADS: "1",
    ...variables,
  };
  let [child, exit] = [];
  const server = {
    home,
    async start() {
      const port = server.url ? new URL(server.url).port : 0;
      const command = ["serve", `--port=${port}`, "--log=warn", "--model-dir", folder, ...options];
      child = spawn(join(homedir(), "dalsegno"), command, { env, stdio: ["ignore", "pipe", "inherit"] });
      exit = once(child, "exit");
      [server.url] = String(await once(child.stdout, "data")).match(/http:\S+/);
    },
    async stop(signal = "SIGKILL") {
      child.kill(signal);
      await exit;
    },
    async call(path, body) {
      const response = await fetch(`${server.url}/${path}`, body && { method: "POST", body: JSON.stringify(body) });
      assert.ok(response.ok, `${path}: ${response.ok || (await response.text())}`);
      return response.json();
    },
  };
  await server.start();
  return server;
}

/** What a user does in a tab, and sees there. */
function user(page) {
  const button = (name, within = page) => within.getByRole("button", { name, exact: true });
  const tab = {
    page,
    button,
    composer: page.getByLabel("Message", { exact: true }),
    picker: page.getByLabel("Model", { exact: true }),
    reply: page.getByRole("article", { name: "Reply" }).last(),
    region: (name) => page.getByRole("region", { name, exact: true }),
    go: (name) => page.getByRole("navigation").getByRole("link", { name }).click(),
    see: (text, within = page) => within.getByText(text).first().waitFor(),
    /** By the keyboard, for two quick clicks on one spot are a double click. */
    async press(name, within = page) {
      await button(name, within).and(page.locator(":enabled")).press("Enter");
    },
    async say(text) {
      await button("Send").and(page.locator(":enabled")).waitFor();
      await tab.composer.fill(text);
      await tab.composer.press("Control+Enter");
    },
    /** Says something, waits for the reply's end, and gives the request. */
    async ask(text) {
      const [request] = await Promise.all([page.waitForRequest("**/chat/completions"), tab.say(text)]);
      await (await request.response())?.finished();
      await button("Send").waitFor();
      return request;
    },
    /** Waits until the server has parsed every reply's Markdown. */
    parsed: () => eventually(() => page.locator(".unparsed").count(), 0),
    turns: () => page.locator("article > :is(.bubble, .markdown)").allTextContents(),
    shows: (...turns) => eventually(tab.turns, turns),
    lists: (...titles) => eventually(() => page.locator("aside li > button:first-child").allTextContents(), titles),
    async deleteChat(title) {
      await tab.press("Delete", page.locator("aside li").filter({ hasText: title }));
      await tab.press("Delete", page.getByRole("dialog"));
    },
  };
  return tab;
}

/** A server, and a browser of its own in which `open` opens tabs. Both end with the test, which an uncaught error fails. */
export async function start(
  test,
  { models = { counter: "counter" }, options = [], device = {}, env = { HF_HUB_OFFLINE: "1" } } = {},
) {
  const [server, context, errors] = [await serve(models, options, env), await browser.newContext(device), []];
  context.setDefaultTimeout(PATIENCE);
  context.on("weberror", (event) => errors.push(event.error().stack));
  test.after(async () => {
    await Promise.all([context.close(), server.stop()]);
    assert.deepEqual(errors, []);
  });
  const open = async (name = "chat") => {
    const page = await context.newPage();
    await page.goto(`${server.url}/#${name}`);
    return user(page);
  };
  return { server, context, open };
}

/** The same with a model whose third reply never ends. */
export async function startReciter(test, settings) {
  const started = await start(test, { models: { reciter: "reciter" }, ...settings });
  await started.server.call("admin/models/settings", { model: "reciter", settings: { defaults: { temperature: 0 } } });
  return started;
}

/** All that the browser keeps for a tab, as one text. */
export const stored = ({ page }) =>
  page.evaluate(async () => {
    const result = (request) =>
      new Promise((resolve) => request.addEventListener("success", () => resolve(request.result)));
    const all = [{ ...localStorage }, { ...sessionStorage }];
    for (const { name } of await indexedDB.databases()) {
      const database = await result(indexedDB.open(name));
      for (const store of database.objectStoreNames) {
        all.push(await result(database.transaction(store).objectStore(store).getAll()));
      }
      database.close();
    }
    return JSON.stringify(all);
  });
