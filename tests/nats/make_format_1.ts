// Made format_1.tar.gz: a store as the release left it, and the receipts of its publishes. It has to
// run on server 2.9.10, since newer servers open an older store but not the other way round.
//
//   SLUICE_NATS_SERVER=… deno run -A tests/nats/make_format_1.ts

import { range } from "../support/data.ts";
import { pack } from "../support/fixtures.ts";
import { joinAsRelease } from "./release.ts";
import { serverIsAtLeast, startServer } from "./server.ts";

if (serverIsAtLeast("2.9.11")) throw new Error("Set SLUICE_NATS_SERVER to a server 2.9.10");

// Errors are stored with their stacks, which would have this machine's paths.
Error.stackTraceLimit = 0;

const USERS = "user:é/1";
const receipts = [];

async function fill(broker) {
  const publish = async (...args) => receipts.push(await broker.publish(...args));

  await broker.createTopic("orders.eu", { retention: { messages: 100 } });
  const billing = broker.subscribe("orders.eu", { group: "billing", ack: "manual" });
  for (const id of range(5)) {
    const payload = { id, at: new Date(id), total: 10n, tags: new Set([Uint8Array.of(id)]) };
    await publish("orders.eu", payload, { key: `é\n${id}`, headers: { source: "web" } });
  }
  (await billing.receive()).ack();
  (await billing.receive()).deadLetter(new RangeError("no stock"));
  (await billing.receive()).nack("busy", { delay: 0 });
  // Leaving with the message in hand spends a second attempt.
  await billing.receive();
  billing.unsubscribe();

  await broker.createTopic(USERS, { partitions: 3, retention: { messages: 2 } });
  for (const n of range(9)) await publish(USERS, n);
  await broker.createTopic("mail", { capacity: 3 });
  await broker.createTopic("sms", { partitions: 2 });
  const senders = broker.subscribe(["mail", "sms"], { group: "senders" });
  await senders.ready;
  senders.unsubscribe();
  for (const n of range(2)) await publish("mail", `mail ${n}`);
  for (const n of range(4)) await publish("sms", `sms ${n}`, { key: `k${n}` });

  const printer = broker.subscribe("prints", { name: "printer" });
  await publish("prints", new Map([["pages", NaN]]));
  (await printer.receive()).deadLetter("jammed");
  await printer.drain();

  // This purges what nobody needs, so that the store has streams with gaps and an empty one.
  await broker.stats();
  await broker.close({ timeout: 0 });
}

await using server = await startServer();
{
  await using released = await joinAsRelease(server);
  await fill(released.broker);
}
await server.kill("SIGINT");
Deno.writeTextFileSync(`${server.dir}/receipts.json`, JSON.stringify(receipts));
pack("tests/nats/format_1.tar.gz", server.dir, ["jetstream", "receipts.json"]);
