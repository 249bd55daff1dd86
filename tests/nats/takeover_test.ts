// Work that a broker leaves half done, or news that it misses.

import { assert, assertEquals } from "@std/assert";
import { payloads, record, take, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { realDelay, track, until, withinPatience } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { loseAt } from "./loss.ts";
import { join, natsTest, startServer } from "./server.ts";
import { errorsOf, replay } from "./support.ts";

const KEEP = { defaults: { retention: { messages: 100 } } };

/** Like `until`, at a pace that suits a wait of ten seconds. */
const eventually = (condition) => until(async () => await condition() || void await realDelay(200));

/** A broker is lost at `point`, while it publishes three due messages. */
async function loseDispatcher(server, prefix, point, options) {
  await using lost = await join(server, options, { prefix });
  await lost.broker.createGroup("g", "t");
  const loss = loseAt(lost, point);
  const at = Date.now() + 1000;
  for (const n of range(3)) track(lost.broker.schedule("t", n, { at, id: `${n}` }));
  await loss;

  await using one = await join(server, {}, { prefix });
  await using two = await join(server, {}, { prefix });
  const seen = [];
  for (const { broker } of [one, two]) {
    broker.subscribe("t", ({ payload }) => void seen.push(payload), { group: "g" });
  }
  assertEquals(await two.broker.unschedule("t", "0"), false, "It is too late to cancel");
  await one.broker.schedule("t", 3, { delay: 0 });
  await eventually(async () => (await topicStats(one.broker)).scheduled === 0);
  await Promise.all([one, two].map(({ broker }) => broker.drain()));
  assertEquals(seen, range(4));
  assertEquals([one, two].flatMap(errorsOf), []);
}

/** A broker is lost at `point`, while it moves a group back from offset 5 to 2. */
async function loseSeeker(server, prefix, point) {
  await using main = await join(server, KEEP, { prefix });
  const { seen, subscription } = record(main.broker, "t", { group: "g" });
  await subscription.ready;
  await main.broker.publishAll("t", range(5));
  await main.broker.drain();
  await main.broker.pause("g");

  await using lost = await join(server, {}, { prefix });
  const loss = loseAt(lost, point);
  track(lost.broker.seek("g", 2));
  await loss;
  await main.broker.publish("t", 5);
  await main.broker.resume("g");
  await eventually(() => seen.includes(5));
  await main.broker.drain();
  assertEquals(seen, [0, 1, 2, 3, 4, 2, 3, 4, 5]);
  const { consumers } = await main.api(`CONSUMER.NAMES.${prefix}_topic_t`);
  assertEquals(consumers.filter((name) => name.startsWith("s_")).length, 0, "A hold is left");
  assertEquals(payloads(await replay(main.broker)), range(6));
  assertEquals(errorsOf(main), []);
}

/** The claims of a lost broker have to be taken over one at a time, for lack of room. */
async function loseDispatcherOfNarrowTopic(server, prefix) {
  await using lost = await join(server, {}, { prefix });
  await lost.broker.createGroup("g", "t");
  const loss = loseAt(lost, /^\w+\.topic\./);
  const at = Date.now() + 1000;
  for (const n of range(3)) track(lost.broker.schedule("t", n, { at }));
  await loss;

  await using main = await join(server, {}, { prefix });
  await main.broker.createTopic("t", { capacity: 1 });
  const messages = await take(main.broker.subscribe("t", { group: "g" }), 3);
  assertEquals(payloads(messages), range(3));
  const spread = messages[2].timestamp - messages[0].timestamp;
  assert(spread < 10_000, `The last came ${spread} ms after the first`);
}

/** Three cancels are cut short. Each would cost 10 s if it were waited for. */
async function loseCanceller(server, prefix) {
  await using lost = await join(server, {}, { prefix });
  await Promise.all(range(3).map((n) => lost.broker.schedule("t", n, { delay: 5000, id: `${n}` })));
  const loss = loseAt(lost, /MSG\.DELETE.*_timers/);
  // The first call runs alone, and the rest side by side.
  for (const id of ["none", "0", "1", "2"]) track(lost.broker.unschedule("t", id));
  await loss;

  await using main = await join(server, {}, { prefix });
  const subscription = main.broker.subscribe("t");
  await subscription.ready;
  const { at } = await main.broker.schedule("t", "next", { delay: 5000 });
  const { payload, timestamp } = await subscription.receive();
  assertEquals(payload, "next");
  assert(timestamp - at < 15_000, `It came ${timestamp - at} ms late`);
}

/** A due message is consumed and purged before its claim is taken over, and the server restarts. */
async function loseDispatcherAndServer() {
  await using server = await startServer();
  await using lost = await join(server);
  await lost.broker.createGroup("g", "t");
  const loss = loseAt(lost, /MSG\.DELETE.*_timers/);
  track(lost.broker.schedule("t", 0, { delay: 0 }));
  await loss;

  await using main = await join(server);
  record(main.broker, "t", { group: "g" });
  await eventually(async () => (await topicStats(main.broker)).held === 0);
  await server.kill("SIGTERM");
  await server.start();
  await eventually(async () => (await topicStats(main.broker)).scheduled === 0);
  assertEquals((await main.broker.publish("t", "next")).offset, 1);
}

// Each may take the 10 s after which a broker counts as lost, so they run side by side.
const LOSSES = {
  "before it publishes": (...at) => loseDispatcher(...at, /^[\w-]+\.topic\./, {}),
  "after it has published": (...at) => loseDispatcher(...at, /MSG\.DELETE.*_timers/, KEEP),
  "after it has published, with no history": (...at) =>
    loseDispatcher(...at, /MSG\.DELETE.*_timers/, {}),
  "after it has published, and the server restarts": loseDispatcherAndServer,
  "before it publishes, on a narrow topic": loseDispatcherOfNarrowTopic,
  "while it cancels": loseCanceller,
  "before a seek deletes the consumer": (...at) => loseSeeker(...at, /CONSUMER\.DELETE.*\.g_/),
  "before a seek makes it anew": (...at) => loseSeeker(...at, /CONSUMER\..*CREATE.*\.g_/),
};

natsTest("others finish what a lost broker was publishing, cancelling or moving", async () => {
  await using server = await startServer();
  const failures = await Promise.all(
    Object.entries(LOSSES).map(([name, run], index) =>
      withinPatience(run(server, `p${index}`)).then(() => [], ({ stack }) => `${name}: ${stack}`)
    ),
  );
  assertEquals(failures.flat(), []);
});

for (const order of ["partition", "none"]) {
  natsTest(
    `a broker that was cut off during a pause keeps to it, with order ${order}`,
    async () => {
      await using server = await startServer();
      await using link = await startLink(server);
      await using main = await join(server);
      await using away = await join(link);
      const { seen, subscription } = record(away.broker, "t", { group: "g", order });
      await subscription.ready;
      await main.broker.publish("t", "before");
      await away.broker.drain();
      await until(() => seen.length === 1);

      link.cut();
      await until(() => away.connection.info === undefined);
      await main.broker.pause("g");
      await main.broker.publish("t", "during");
      link.resume();
      await until(() => away.connection.info);
      await realDelay(500);
      assertEquals(seen.includes("during"), false);

      // The pause took it for gone, so this shows that it has made itself known again.
      await main.broker.resume("g");
      const resumed = Date.now();
      await until(() => seen.includes("during"));
      assert(Date.now() - resumed < 20_000, "It heard of the resume only by its routine check");
      assertEquals([main, away].flatMap(errorsOf), []);
    },
  );
}
