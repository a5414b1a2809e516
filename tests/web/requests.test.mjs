// The Requests page says what became of a request.

import assert from "node:assert/strict";
import { test } from "node:test";
import { start } from "./harness.mjs";

test("a failed request shows the error that its client got, as text", async (run) => {
  const { server, open } = await start(run);
  const body = JSON.stringify({ model: "<b>absent</b>", prompt: "Go" });
  const { error } = await (await fetch(`${server.url}/v1/completions`, { method: "POST", body })).json();
  const tab = await open("requests");
  await tab.press("Details", tab.region("Recent"));
  await tab.see(error.message);
  await tab.see("It ended before its prompt was read.");
});

test("an open row keeps its place while newer requests come", async (run) => {
  const { server, open } = await start(run);
  const ask = () => server.call("v1/completions", { prompt: "Go", max_tokens: 1 });
  await ask();
  const tab = await open("requests");
  await tab.press("Details");
  const top = async () => (await tab.page.locator(".details").boundingBox()).y;
  const before = await top();
  await Promise.all([ask(), ask()]);
  await tab.button("Show 2 newer").waitFor();
  assert.equal(await top(), before);
  await tab.press("Show 2 newer");
  await tab.button("Details").nth(2).waitFor();
});
