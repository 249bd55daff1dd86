// For each line of its input, opens that store at that instant, and publishes its own number.

import process from "node:process";
import { createInterface } from "node:readline";
import { open, say } from "./program.ts";

const number = Number(Deno.args[0]);
say("ready");
for await (const line of createInterface({ input: process.stdin })) {
  const { path, at } = JSON.parse(line);
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, at - Date.now());
  {
    await using broker = open(path);
    await broker.createGroup("openers", "opened");
    await broker.publish("opened", number);
  }
  say(`closed ${path}`);
}
