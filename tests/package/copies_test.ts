// Two copies of the package in one program, as when two dependencies each bring their own.

import { cpSync } from "node:fs";
import { pathToFileURL } from "node:url";
import {
  Broker,
  BrokerClosedError,
  ChannelClosedError,
  InvalidPayloadError,
  OffsetOutOfRangeError,
  select,
  TopicFullError,
  trySelect,
} from "@sluice/broker";
import { assert, assertEquals, assertRejects, assertThrows } from "@std/assert";
import { payloads, take } from "../conformance/harness.ts";
import { connect, headers, startServer } from "../nats/server.ts";
import { ROOT, tempDir } from "../support/process.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { track, turn } from "../support/waiting.ts";

const { version, exports } = JSON.parse(Deno.readTextFileSync(`${ROOT}deno.json`));

/** Returns all that a copy of the package exports. The copy may claim `another` version. */
async function importCopy(another = undefined) {
  using dir = tempDir();
  for (const name of ["src", "mod.ts"]) {
    cpSync(`${ROOT}${name}`, `${dir.path}/${name}`, { recursive: true });
  }
  if (another) {
    const file = `${dir.path}/src/base/copies.ts`;
    const source = Deno.readTextFileSync(file);
    assert(source.includes(`"${version}"`), "VERSION is not the version in deno.json");
    Deno.writeTextFileSync(file, source.replace(`"${version}"`, `"${another}"`));
  }
  const copy = {};
  for (const entry of Object.values(exports)) {
    Object.assign(copy, await import(pathToFileURL(`${dir.path}/${entry}`).href));
  }
  return copy;
}

const twin = await importCopy();

async function assertServes(engine) {
  await using broker = new Broker({
    engine,
    defaults: { capacity: 2, retention: { messages: 0 } },
    onEvent() {},
  });
  const subscription = broker.subscribe("t", { group: "g" });
  await broker.publishAll("t", ["a", "b"]);
  await assertRejects(() => broker.publish("t", "c", { wait: false }), TopicFullError);
  await assertRejects(() => broker.publish("u", () => {}), InvalidPayloadError);
  await broker.createTopic("kept", { retention: { messages: 5 } });
  await assertRejects(() => broker.subscribe("kept", { from: 9 }).ready, OffsetOutOfRangeError);

  const waiting = broker.publish("t", "c");
  (await subscription.receive()).deadLetter("no");
  assertEquals(payloads(await take(subscription, 2)), ["b", "c"]);
  await waiting;
  assertEquals((await broker.deadLetters.list())[0].message.payload, "a");

  await broker.publishAll("t", ["d", "e"]);
  const refused = track(broker.publish("t", "f"));
  await broker.close();
  await assertRejects(() => refused.promise, BrokerClosedError);
}

Deno.test("copies: a broker runs on sqlite() of another copy", async () => {
  using dir = tempDir();
  await assertServes(twin.sqlite(`${dir.path}/store.db`, { sync: "normal" }));
});

Deno.test({
  name: "nats: a broker runs on jetstream() of another copy",
  ignore: !NATS_SERVER,
  async fn() {
    await using server = await startServer();
    const connection = await connect({ servers: server.address });
    try {
      await assertServes(twin.jetstream({ connection, headers }));
    } finally {
      await connection.close();
    }
  },
});

Deno.test("copies: select takes a channel of another copy, to receive and to send", async () => {
  const channel = new twin.Channel();
  assertEquals(trySelect({ channel, sent: channel.sendCase(0) }), undefined);
  const receiving = select({ channel });
  await channel.send(1);
  assertEquals((await receiving).value, 1);
  const sending = select({ sent: channel.sendCase(2) });
  assertEquals(await channel.receive(), 2);
  assertEquals((await sending).key, "sent");
  channel.close();
  assertEquals((await select({ channel })).done, true);
  await assertRejects(() => select({ sent: channel.sendCase(3) }), ChannelClosedError);
});

Deno.test("copies: select takes a subscription and a timeout of another copy", async () => {
  await using broker = new twin.Broker();
  const subscription = broker.subscribe("t");
  assertEquals((await select({ subscription, idle: twin.after(1) })).key, "idle");
  const picked = select({ subscription, idle: twin.after(60_000) });
  await turn();
  await broker.publish("t", "a");
  assertEquals((await picked).value.payload, "a");
  subscription.unsubscribe();
  assertEquals((await select({ subscription })).done, true);
});

Deno.test("copies: an error is an instance of its own class in each, and of no other", async () => {
  await using broker = new twin.Broker({ defaults: { capacity: 1 } });
  broker.subscribe("t");
  await broker.publish("t", 1);
  const error = await assertRejects(() => broker.publish("t", 2, { wait: false }), TopicFullError);
  class Special extends TopicFullError {}
  assertEquals([error instanceof BrokerClosedError, error instanceof Special], [false, false]);
  for (const other of [new Error(), null, undefined, "TopicFullError"]) {
    assertEquals(other instanceof TopicFullError, false);
  }
});

Deno.test("copies: another version is refused, and told that there are two copies", async () => {
  using dir = tempDir();
  const other = await importCopy("987.0.0");
  const engine = other.sqlite(`${dir.path}/store.db`);
  const errors = [assertThrows(() => new Broker({ engine }), TypeError, "two copies")];
  await using broker = new other.Broker();
  const channel = new other.Channel();
  for (const source of [channel, channel.sendCase(1), other.after(0), broker.subscribe("t")]) {
    errors.push(assertThrows(() => trySelect({ source }), TypeError, "two copies"));
    errors.push(await assertRejects(() => select({ source }), TypeError, "two copies"));
  }
  for (const { message } of errors) {
    assert(message.includes(version), `The version in deno.json is not in: ${message}`);
  }
});
