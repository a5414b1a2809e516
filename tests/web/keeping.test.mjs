// What was said or typed is kept, whatever fails.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { eventually, start, startReciter, stored } from "./harness.mjs";

const TWO_EXCHANGES = ["First", "Reply 1.", "Second", "Reply 2."];

test("regenerating or editing while the server is down keeps the turns and the edit", async (run) => {
  const { server, open } = await start(run);
  const tab = await open();
  await tab.ask("First");
  await tab.ask("Second");
  await server.stop();
  await tab.press("Regenerate");
  await tab.see("does not answer", tab.page.getByRole("main"));
  await tab.shows(...TWO_EXCHANGES);

  const edited = tab.page.getByLabel("Edited message");
  await tab.press("Edit", tab.page.getByRole("article").first());
  await edited.fill("Instead");
  await Promise.all([tab.page.waitForEvent("requestfailed", (it) => it.method() === "POST"), edited.press("Enter")]);
  await tab.shows(...TWO_EXCHANGES.slice(1));
  assert.equal(await edited.inputValue(), "Instead");

  await server.start();
  await tab.page.reload();
  await tab.picker.waitFor();
  await tab.press("Send again");
  await tab.shows("Instead", "Reply 1.");
  await tab.button("Send").waitFor();
  await tab.press("Previous version");
  await tab.shows(...TWO_EXCHANGES);
  await tab.page.reload();
  await tab.ask("Third");
  await tab.shows(...TWO_EXCHANGES, "Third", "Reply 3.");
});

for (const [how, end] of Object.entries({
  closed: ({ page }) => page.close(),
  crashed: async ({ page }) => {
    const session = await page.context().newCDPSession(page);
    session.send("Page.crash").catch(() => {});
    await page.waitForEvent("crash");
  },
})) {
  test(`a tab that is ${how} in mid-reply leaves the reply as far as it came`, async (run) => {
    const { open } = await startReciter(run);
    const first = await open();
    await first.ask("First");
    await first.ask("Second");
    await first.say("Never end");
    await first.see("!!!", first.reply);
    const seen = (await first.turns()).at(-1);
    if (how === "crashed") await eventually(async () => (await stored(first)).includes(seen), true);
    await end(first);
    const second = await open();
    await second.press("First");
    await second.see("interrupted", second.reply);
    assert.ok((await second.turns()).at(-1).startsWith(seen));
    await second.button("Regenerate").waitFor();
  });
}

test("a draft outlasts a reload, stays with its chat, and goes once it is sent", async (run) => {
  const tab = await (await start(run)).open();
  const hasDraft = (text) => eventually(() => tab.composer.inputValue(), text);
  await tab.composer.fill("First");
  await tab.page.reload();
  await hasDraft("First");
  await tab.ask("First");
  await tab.composer.fill("For the first");
  await tab.press("New chat");
  await hasDraft("");
  await tab.press("First");
  await tab.page.reload();
  await hasDraft("For the first");
});

test("a dialog keeps what was typed into it until Cancel", async (run) => {
  const tab = await (await start(run)).open();
  const box = tab.page.getByRole("dialog");
  for (const [page, opener, label] of [
    ["Chat", "Sampling", "System message"],
    ["Models", "Download a model", "Hub id"],
  ]) {
    const field = tab.page.getByLabel(label);
    await tab.go(page);
    await tab.press(opener);
    await field.fill("Typed");
    await tab.page.mouse.click(3, 3);
    assert.equal(await box.isVisible(), true);
    await tab.page.keyboard.press("Escape");
    await tab.page.reload();
    await tab.press(opener);
    assert.equal(await field.inputValue(), "Typed");
    await tab.press("Cancel");
    await box.waitFor({ state: "detached" });
    await tab.press(opener);
    assert.equal(await field.inputValue(), "");
    await tab.page.mouse.click(3, 3);
    await box.waitFor({ state: "detached" });
  }
});

test("chats are kept though local storage is full", async (run) => {
  const tab = await (await start(run)).open();
  await tab.page.evaluate(() => {
    for (let size = 1 << 22, name = 0; size >= 1; name++) {
      try {
        localStorage.setItem(name, "x".repeat(size));
      } catch {
        size >>= 1;
      }
    }
  });
  await tab.ask("First");
  await eventually(async () => (await stored(tab)).includes("predicted_n"), true);
  await tab.page.reload();
  await tab.shows("First", "Reply 1.");
});

test("past the browser's quota the chat says so, and is stored once there is room", async (run) => {
  const { server, context, open } = await start(run);
  const session = await context.newCDPSession((await open("none")).page);
  await session.send("Storage.overrideQuotaForOrigin", { origin: server.url, quotaSize: 1 });
  const tab = await open();
  await tab.ask("First");
  const warning = tab.page.getByText("storage is full or blocked");
  await warning.waitFor();
  await session.send("Storage.overrideQuotaForOrigin", { origin: server.url });
  await warning.waitFor({ state: "detached" });
  const other = await open();
  await other.press("First");
  await other.shows("First", "Reply 1.");
});

test("with all storage blocked the chat works, and asks before the tab is left", async (run) => {
  const { context, open } = await start(run, { options: ["--api-key=root"] });
  await context.addInitScript(() => {
    const get = () => {
      throw new DOMException("Access is denied.", "SecurityError");
    };
    for (const name of ["localStorage", "sessionStorage", "indexedDB"]) Object.defineProperty(window, name, { get });
  });
  const tab = await open();
  await tab.page.getByLabel("Admin key").fill("root");
  await tab.press("Unlock");
  await tab.ask("First");
  await tab.see("storage is full or blocked");
  const [question] = await Promise.all([tab.page.waitForEvent("dialog"), tab.page.close({ runBeforeUnload: true })]);
  await question.dismiss();
  await tab.ask("Second");
  await tab.shows(...TWO_EXCHANGES);
});

for (const isBlocked of [false, true]) {
  test(`storage of format 1 opens whole, with the database ${isBlocked ? "blocked" : "in order"}`, async (run) => {
    const fixture = JSON.parse(readFileSync(new URL("storage-1.json", import.meta.url)));
    const models = { another: "counter", counter: "counter" };
    const { context, open } = await start(run, { models, options: ["--api-key=root"] });
    if (isBlocked) await context.addInitScript(() => Object.defineProperty(window, "indexedDB", { value: null }));
    const tab = await open();
    tab.page.on("dialog", (question) => question.accept());
    await tab.page.evaluate((fixture) => {
      for (const [place, values] of Object.entries(fixture)) Object.assign(window[place], values);
    }, fixture);
    const chats = Object.entries(fixture.localStorage).filter(([name]) => name.includes(".chat."));
    assert.equal(chats.length, 2);

    for (const _ of ["as it is moved", "once it is moved"]) {
      await tab.page.reload();
      await tab.page.locator("html[data-theme=dark][data-readable]").waitFor();
      await tab.lists("Count", "Show me markup");
      await tab.press("Show me markup");
      await tab.parsed();
      await tab.see("reciter, is not available");
      const turns = await tab.turns();
      assert.deepEqual(turns.slice(2), ["שלום, 世界 🎼\nand a second line", "The second reply.", "Never end", "!!!!!"]);
      assert.match(turns[1], /^Here is bold.*return 42.*nested/s);
      assert.match(await tab.page.locator("details").textContent(), /They want markup\./);
      await tab.see(/^reciter · cut at the token limit · .*5 tokens/, tab.reply);
      await tab.press("Count");
      await tab.see("does not answer", tab.reply);
      const left = () =>
        tab.page.evaluate(() => Object.keys(localStorage).filter((it) => it.includes(".chat.")).length);
      await eventually(left, isBlocked ? 2 : 0);
    }

    const { model, messages, seed, temperature } = (await tab.ask("And now?")).postDataJSON();
    assert.deepEqual([model, seed, temperature], ["counter", 7, 0]);
    const said = messages.map(({ content }) => content);
    assert.deepEqual(said, ["Be brief.", "Count", "Reply 1.", "Are you there?", "And now?"]);
    await tab.deleteChat("Show me markup");
    await tab.page.reload();
    await tab.lists("Count");
    await eventually(() => tab.page.evaluate(() => JSON.stringify(localStorage).includes("Show me markup")), false);
  });
}
