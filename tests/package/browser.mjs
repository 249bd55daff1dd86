// Runs the compiled program in headless Chromium, from the folder that it is installed in.

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import process from "node:process";
import { chromium } from "playwright-core";

const PACKAGE = "/node_modules/@sluice/broker";
const imports = {
  "@sluice/broker": `${PACKAGE}/mod.js`,
  "@sluice/broker/channel": `${PACKAGE}/src/channel/mod.js`,
};
const server = createServer(async ({ url }, response) => {
  const script = /^(\/[\w@-]+)+\.js$/.test(url) && await readFile(`.${url}`).catch(() => "");
  response.setHeader("content-type", script ? "text/javascript" : "text/html");
  response.end(script || `<script type="importmap">${JSON.stringify({ imports })}</script>`);
});
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));

const browser = await chromium.launch({ executablePath: process.argv[2] });
try {
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}/`);
  const outcome = await page.evaluate(async () => {
    const { exercise, flood } = await import("/out/program.js");
    return `memory ${await exercise()} flood ${await flood()}`;
  });
  console.log(browser.version(), outcome);
} finally {
  await browser.close();
  server.close();
}
