// Made format_2.tar.gz: a store with what `fill` stores, and what brokers leave that are lost half
// way. It has to run on server 2.9.10, since newer servers open an older store but not the other way
// round. The tests need the server's own timers to have run out, which they have 40 s later.
//
//   SLUICE_NATS_SERVER=… deno run -A --import-map tests/offline/import_map.json \
//     tests/nats/make_format_2.ts

import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import { DAY } from "../conformance/harness.ts";
import { fill, KEY_AGE, publisherOf, stopClock, writeNotes } from "../sqlite/format_2_contents.ts";
import { pack } from "../support/fixtures.ts";
import { never, until } from "../support/waiting.ts";
import { connect, headers, join, serverIsAtLeast, startServer } from "./server.ts";

if (serverIsAtLeast("2.9.11")) throw new Error("Set SLUICE_NATS_SERVER to a server 2.9.10");

// Errors are stored with their stacks, which would have this machine's paths.
Error.stackTraceLimit = 0;

const TIMER_REMOVAL = "DELETE.sluice_timers";

/** Runs `work` on a broker that is cut off as it first sends to a subject that has `text`. */
async function loseAt(text, work) {
  const connection = await connect({ servers: server.address });
  const publish = connection.publish.bind(connection);
  const lost = Promise.withResolvers();
  connection.publish = (subject, ...rest) => {
    if (!subject.includes(text)) return publish(subject, ...rest);
    connection.publish = () => {};
    lost.resolve();
  };
  const broker = new Broker({ engine: jetstream({ connection, headers }), onEvent() {} });
  await Promise.race([lost.promise, work(broker).then(never)]);
  await connection.close();
  await broker.close({ timeout: 0 }).catch(() => {});
}

async function leaveHalfDone(broker) {
  // A message whose key has no record.
  await broker.createTopic("hooks", { retention: { messages: 10 }, idempotency: { age: KEY_AGE } });
  await loseAt("sluice.keys.", (lost) => lost.publish("hooks", 1, { idempotencyKey: "k" }));

  // Claims on a message that is cancelled and on one that is published. Both still have a timer.
  await broker.createGroup("sleepers", "alarms");
  await broker.schedule("alarms", "cancelled", { delay: DAY, id: "a" });
  await broker.schedule("alarms", "kept", { delay: DAY });
  await loseAt(TIMER_REMOVAL, (lost) => lost.unschedule("alarms", "a"));
  await broker.createGroup("ringers", "bells");
  await broker.schedule("bells", "rung", { delay: DAY });
  await broker.close({ drain: false }); // Or it would publish that one itself.
  {
    using _tomorrow = stopClock(Date.now() + DAY);
    await loseAt(TIMER_REMOVAL, (lost) => lost.schedule("bells", "later", { delay: DAY }));
  }

  // A broker's records, its claim on a letter, a message in hand, and a job that is long in hand.
  await loseAt("sluice.topic.end.", async (lost) => {
    const packers = lost.subscribe("parcels", { group: "packers" });
    const renderers = lost.subscribe("videos", { group: "renderers", order: "none" });
    await lost.publish("parcels", "in hand");
    await lost.publish("videos", "long", { key: "k" });
    await Promise.all([packers.receive(), renderers.receive()]);
    const [, { subscription }] = await lost.deadLetters.list();
    const printer = lost.subscribe("prints", { name: subscription });
    await printer.ready;
    await lost.deadLetters.redrive({ subscription });
    await printer.receive();
    await using other = await join(server);
    await until(async () => (await other.broker.pending({ topic: "videos" })).length > 0);
    await lost.publish("end", null);
  });
}

stopClock(Date.now());
await using server = await startServer();
const receipts = [];
{
  await using main = await join(server);
  await fill(main.broker, publisherOf(main.broker, receipts));
  // This purges what nobody needs, so that the store has streams with gaps and empty ones.
  await main.broker.stats();
  await leaveHalfDone(main.broker);
}
await server.kill("SIGINT");
writeNotes(server.dir, receipts);
pack("tests/nats/format_2.tar.gz", server.dir, ["jetstream", "notes.json"]);
