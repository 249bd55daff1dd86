// A released broker and a current one on the same server, as during a rolling upgrade.

import { assert, assertEquals, assertRejects } from "@std/assert";
import { fail, record } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { track, until, withinPatience } from "../support/waiting.ts";
import { HAS_RELEASE, joinAsRelease } from "./release.ts";
import { join, startServer } from "./server.ts";

/** Runs `check` both ways round, since the first broker makes the streams and consumers. */
function test(name, defaults, check) {
  for (const first of ["released", "current"]) {
    Deno.test({
      name: `nats: beside the release, ${name} (${first} first)`,
      ignore: !NATS_SERVER || !HAS_RELEASE,
      async fn() {
        await using server = await startServer();
        await using released = await joinAsRelease(server, { defaults });
        await using current = await join(server, { defaults });
        const brokers = [released.broker, current.broker];
        await withinPatience(check(first === "released" ? brokers : brokers.reverse()));
        const events = [...released.events, ...current.events];
        assertEquals(events.filter(({ type }) => type === "error"), []);
      },
    });
  }
}

const KEYS = 4;
const BURST = 40;
const BURSTS = 3;

const keyOf = ([who, n]) => `${who}/${n % KEYS}`;

async function publishBursts(broker, who) {
  for (const burst of range(BURSTS)) {
    const payloads = range(BURST, burst * BURST).map((n) => [who, n]);
    await Promise.all(payloads.map((p) => broker.publish("t", p, { key: keyOf(p) })));
  }
}

// With the small capacity, bursts are refused in part and sent again.
for (const capacity of [1000, 7]) {
  test(`all is handled once and in order, at capacity ${capacity}`, {
    partitions: 3,
    capacity,
  }, async (brokers) => {
    const handled = [];
    const members = [];
    const lone = [];
    // Each member keeps its first message until the other has one, so that both take part.
    const both = Promise.withResolvers();
    for (const broker of brokers) {
      members.push(record(broker, "t", { group: "g", concurrency: 1 }, ({ payload }) => {
        handled.push(payload);
        if (members.every(({ seen }) => seen.length > 0)) both.resolve();
        return both.promise;
      }));
      lone.push(record(broker, "t"));
      await Promise.all([members.at(-1).subscription.ready, lone.at(-1).subscription.ready]);
    }
    await Promise.all(brokers.map(publishBursts));
    await Promise.all(brokers.map((broker) => broker.drain()));

    const published = range(2).flatMap((who) => range(BURSTS * BURST).map((n) => [who, n]));
    const byKey = (payloads) => payloads.toSorted((a, b) => keyOf(a).localeCompare(keyOf(b)));
    for (const seen of [handled, ...lone.map(({ seen }) => seen)]) {
      assertEquals(byKey(seen), byKey(published));
    }
  });
}

for (const [kind, options] of [["group", { group: "g" }], ["lone subscription", {}]]) {
  test(`a ${kind} holds back the other's publishers`, { capacity: 3 }, async ([one, two]) => {
    const gate = Promise.withResolvers();
    const { seen, subscription } = record(one, "t", options, () => gate.promise);
    await subscription.ready;
    const publishes = range(10).map((n) => track(two.publish("t", n)));
    await publishes[2].promise;
    await assertRejects(() => one.publish("t", -1, { wait: false }), Error, "is full");
    assert(publishes.slice(3).every(({ state }) => state === "pending"));
    gate.resolve();
    await Promise.all(publishes.map(({ promise }) => promise));
    await one.drain();
    assertEquals(seen, range(10));
  });
}

test("each redrives a letter to a subscription of the other", {}, async ([one, two]) => {
  for (const [name, owner, other] of [["a", one, two], ["b", two, one]]) {
    const options = { name, retry: { maxAttempts: 1 } };
    const { seen, subscription } = record(owner, name, options, () => seen.length > 1 || fail());
    await subscription.ready;
    const { id } = await other.publish(name, 10n);
    const { message, error } = await until(async () => (await other.deadLetters.list())[0]);
    assertEquals([message.id, message.payload, error.message], [id, 10n, "boom"]);
    assertEquals(await other.deadLetters.redrive(), 1);
    await until(async () => (await other.deadLetters.list()).length === 0);
    assertEquals(seen, [10n, 10n]);
  }
});
