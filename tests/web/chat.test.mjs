// Reading and writing in the chat, also by keyboard and on a phone.

import assert from "node:assert/strict";
import { test } from "node:test";
import { eventually, start, startReciter } from "./harness.mjs";

const contents = (request) => request.postDataJSON().messages.map(({ content }) => content);

test("a reply keeps its indentation, its direction and its links", async (run) => {
  const { context, open } = await start(run);
  const content = [
    "Code:\n\n    if x:\n        y = *a* + 1",
    "def f():\n  return 1",
    "Python היא שפה טובה.",
    "[One](https://a.example/A_(b)) https://a.example/C_(d), (https://a.example/e) 见https://a.example/f。然后https://a.example/g以及",
  ].join("\n\n");
  const body = `data: ${JSON.stringify({ choices: [{ delta: { content }, finish_reason: "stop" }] })}\n\n`;
  await context.route("**/chat/completions", (route) => route.fulfill({ body }));
  const { ask, reply, page, parsed } = await open();
  await ask("Rust هي لغة برمجة");
  await reply.locator("pre").waitFor();
  await parsed();
  assert.equal(await reply.locator("pre").textContent(), "if x:\n    y = *a* + 1");
  assert.equal(await reply.getByText("def f").innerText(), "def f():\n  return 1");
  const directions = (all) => all.map((it) => getComputedStyle(it).direction);
  assert.deepEqual(await page.locator(".bubble, .markdown p").evaluateAll(directions), [
    "rtl",
    "ltr",
    "ltr",
    "rtl",
    "ltr",
  ]);
  const paths = await reply.getByRole("link").evaluateAll((all) => all.map(({ pathname }) => pathname));
  assert.deepEqual(paths, ["/A_(b)", "/C_(d)", "/e", "/f", "/g"]);
  assert.equal(await page.getByRole("log").getByRole("article").count(), 2);
});

/** Replies then come from `window.write`, which takes a delta and a finish reason. */
function scriptReplies() {
  const { fetch } = window;
  window.fetch = async (path, options) => {
    if (!path.endsWith("chat/completions")) return fetch(path, options);
    const start = (stream) => {
      window.write = (content, reason) => {
        stream.enqueue(`data: ${JSON.stringify({ choices: [{ delta: { content }, finish_reason: reason }] })}\n\n`);
        if (reason) stream.close();
      };
    };
    return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
  };
}

test("a growing reply is parsed from its last blocks on, and whole at its end", async (run) => {
  const { context, server, open } = await start(run);
  await context.addInitScript(scriptReplies);
  const [{ page, say, see, reply }, sent] = [await open(), []];
  page.on("request", (request) => request.url().endsWith("/markdown") && sent.push(request.postDataJSON().text));
  const write = (...given) => page.evaluate((given) => window.write(...given), given);
  const shows = (selector, ...texts) => eventually(() => reply.locator(selector).allTextContents(), texts);
  await say("Go");
  await page.waitForFunction(() => window.write);
  await write("Title 🎼\n===\n\n**注意：**这里 [far]\n\n1. one\n\n2");
  await shows("h2, strong, li", "Title 🎼", "注意：", "one");
  await write(". two\n\n```js\nlet a");
  await shows("ol:only-of-type li, pre", "one", "two", "let a");
  assert.equal(sent.at(-1), "1. one\n\n2. two\n\n```js\nlet a");

  await server.stop();
  await write(";\n```\n\n*Still* here");
  await see("*Still* here", reply);
  await server.start();
  await write(`\n\n${">".repeat(5000)} deep\n\n[far]: https://a.example/`, "stop");
  await shows("h2, a, pre, em", "Title 🎼", "far", "let a;", "Still");
  assert.match(await reply.textContent(), /deep/);
});

test("a message that is too long does not block later ones", async (run) => {
  const { server, open } = await start(run);
  await server.call("admin/models/settings", { model: "counter", settings: { context: 256 } });
  const tab = await open();
  const long = "Long ".repeat(500);
  await tab.ask(long);
  await tab.see("cannot be used", tab.reply);
  await tab.ask("Short");
  await tab.shows(long, "", "Short", "Reply 1.");
});

test("a chat keeps and shows its model and its system message when another is given new ones", async (run) => {
  const tab = await (await start(run, { models: { Old: "counter", Newer: "counter" } })).open();
  for (const name of ["Old", "Newer"]) {
    await tab.press("New chat");
    await tab.picker.selectOption(name);
    await tab.press("Sampling");
    await tab.page.getByLabel("System message").fill(`For ${name}`);
    await tab.press("Save");
    assert.deepEqual(contents(await tab.ask(name)), [`For ${name}`, name]);
  }
  await tab.press("Old");
  await tab.page.reload();
  await tab.see("For Old", tab.region("This chat's instructions"));
  assert.equal(await tab.picker.inputValue(), "Old");
  const request = await tab.ask("On");
  assert.deepEqual([request.postDataJSON().model, ...contents(request)], ["Old", "For Old", "Old", "Reply 1.", "On"]);
  await tab.deleteChat("Newer");
  await eventually(() => tab.page.evaluate(() => document.activeElement.ariaLabel), "History");
});

test("an arrow key scrolls up during a reply, which then leaves the view alone", async (run) => {
  const tab = await (await startReciter(run, { device: { viewport: { width: 700, height: 400 } } })).open();
  await tab.ask("First");
  await tab.ask("Second");
  await tab.say("Never end");
  await tab.see("!!!", tab.reply);
  const view = tab.region("Conversation");
  await view.press("ArrowUp");
  await eventually(() => view.evaluate((it) => it.scrollHeight - it.scrollTop - it.clientHeight > 100), true);
});

test("on a phone Enter starts a line, actions have names, and the model's name is whole", async (run) => {
  const device = { viewport: { width: 320, height: 640 }, isMobile: true, hasTouch: true };
  const tab = await (await start(run, { device, models: { "SmolLM2-360M-Instruct": "counter" } })).open();
  assert.ok((await tab.picker.boundingBox()).width > 250);
  await tab.composer.pressSequentially("One\nTwo");
  await tab.button("Send").tap();
  await tab.shows("One\nTwo", "Reply 1.");
  const shownName = (name) => tab.button(name).evaluate((it) => getComputedStyle(it, "::after").content);
  assert.equal(await shownName("Regenerate"), '"Regenerate"');
  await tab.go("Models");
  assert.equal(await shownName("Quantize"), '"Quantize"');
  assert.equal(await tab.page.locator("main").evaluate((it) => it.scrollWidth - it.clientWidth), 0);
});
