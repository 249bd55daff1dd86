// Tests of several brokers on one store, on the real clock, for every engine that can be shared.
// A test file imports some of them, and hands `runOn` a rig:
//
//   name       the prefix of its tests
//   traits     what it is like, from the list below
//   noticesIn  the milliseconds within which a broker that is lost is noticed
//   prepare    returns, for each test, a disposable site
//
// A site has:
//   join(options)        a disposable `{ broker, events }`, as another process would have
//   joinDoomed()         a broker that can be lost without closing, as doomed.ts describes
//   entrance             for worker.ts: a module that exports `join`, and the address it takes
//   foundGroup(order)    makes the group "g" on the topic "t"
//   flush()              waits until what the first broker has done has reached the store
//   attemptIsRecorded()  waits until the store has a failed attempt of "g"
//   stored(topic)        counts a topic's messages, without a broker that might purge them
//   checkGroup(topics)   optional: throws if the store's records of "g" disagree
//   handedBack(topic)    optional: whether a worker has given back jobs that it had fetched
//
// Traits:
//   remote    a server has the store, and knows what each broker has in hand
//   pulled    any member may be sent what no other has in hand
//   aside     a job that is put off or slow leaves the topic, and is not counted in `held`
//   assigned  each partition of a group belongs to one broker at a time

import { assertEquals, assertRejects } from "@std/assert";
import { withinPatience } from "../support/waiting.ts";

const tests = [];

/** Declares a test that opens its own brokers, for the rigs that have the trait it `needs`. */
export function scenario(name, run, needs?) {
  tests.push({ name, run, needs });
}

/** Declares a test of two brokers with the same options. */
export function test(name, { needs, ...options }, run) {
  scenario(name, async (site) => {
    await using one = await site.join(options);
    await using two = await site.join(options);
    await withinPatience(run(one.broker, two.broker, site));
    assertEquals([one, two].flatMap(errorsOf), []);
  }, needs);
}

export function runOn({ name: prefix, traits, noticesIn, ignore, prepare }) {
  const is = (trait) => traits.includes(trait);
  for (const { name, run, needs } of tests) {
    if (needs && !is(needs)) continue;
    Deno.test(`${prefix}: ${name}`, { ignore }, async () => {
      await using site = await prepare();
      await run({ ...site, is, noticesIn });
    });
  }
}

/** Only a remote broker has to ask first. Any other may throw at once from `subscribe`. */
export const assertDisagrees = (site, join) =>
  assertRejects(site.is("remote") ? join : async () => await join(), TypeError, "must agree");

export const errorsOf = ({ events }) =>
  events.filter(({ type }) => type === "error").map(({ description }) => description);

/** All that a topic with retention holds. */
export const replay = (broker, topic = "t") =>
  Array.fromAsync(broker.subscribe(topic, { from: "earliest", until: "end" }));
