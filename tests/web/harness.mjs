// Starts the binary and the browser. `tests/web/run` has put the binary and a model in the home folder.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, symlinkSync } from "node:fs";
import { createRequire } from "node:module";
import { homedir, networkInterfaces, tmpdir } from "node:os";
import { join } from "node:path";

if (Object.keys(networkInterfaces()).join() !== "lo") {
  throw new Error("the browser runs only in a network namespace with just loopback: use tests/web/run");
}

/** Only a fault waits this long. */
const PATIENCE = 90_000;

/** A name that would be an element, were it taken as markup. */
export const MODEL = "<img src=x onerror=alert(1)>";

const { chromium } = createRequire(import.meta.url)("playwright-core");
export const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });

/** A server that has the model but has not loaded it, and a page that notes every error of its console. */
export async function start(...options) {
  const [home, models] = [0, 1].map(() => mkdtempSync(join(tmpdir(), "server-")));
  symlinkSync(join(homedir(), "reciter"), join(models, MODEL));
  const env = {
    DALSEGNO_HOME: home,
    HF_HOME: home,
    HF_HUB_OFFLINE: "1",
    DALSEGNO_DEVICE: "cpu",
    DALSEGNO_THREADS: "1",
  };
  const command = ["serve", "--port=0", "--log=warn", "--model-dir", models, ...options];
  const server = spawn(join(homedir(), "dalsegno"), command, { env, stdio: ["ignore", "pipe", "inherit"] });
  const [url] = String(await once(server.stdout, "data")).match(/http:\S+/);

  const page = await browser.newPage();
  const errors = [];
  page.setDefaultTimeout(PATIENCE);
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  page.on("pageerror", (error) => errors.push(error.stack));
  await page.goto(url);
  return { server, url, page, errors };
}
