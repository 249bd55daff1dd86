// A shop in one process: two checkouts publish orders, and three services each read all of them.
//
//   deno task start

import { Broker } from "@sluice/broker";

interface Order {
  id: number;
  item: string;
  country: string;
}

const sleep = (ms: number): Promise<void> => new Promise((resolve) => setTimeout(resolve, ms));
const say = (who: string, text: string): void => console.log(`  ${who.padEnd(10)} ${text}`);

await using broker = new Broker<{ orders: Order }>({
  topics: { orders: { capacity: 4 } },
  onEvent(event): void {
    if (event.type === "retry") say("broker", `${event.subscription} failed (${event.error})`);
    if (event.type === "dead-letter") {
      const { subscription, attempts } = event.letter;
      say("broker", `${subscription} gave up after ${attempts} attempts: it is now a dead letter`);
    }
  },
});

// Fast: a plain loop. Coming round acknowledges the message before.
async function bill(): Promise<void> {
  for await (const { payload } of broker.subscribe("orders", { name: "billing" })) {
    say("billing", `charged order ${payload.id}`);
  }
}

// Flaky: a handler that throws gets the same message again, and the next one waits.
broker.subscribe("orders", ({ payload, attempt }) => {
  if (payload.id === 2 && attempt < 3) throw "the mail server is busy";
  if (attempt > 1) say("email", `confirmed order ${payload.id} on attempt ${attempt}`);
}, { name: "email" });

// Slow, and it cannot ship everywhere.
const routes = new Set(["FR", "JP"]);
broker.subscribe("orders", async ({ payload }) => {
  await sleep(80);
  if (!routes.has(payload.country)) throw `no route to ${payload.country} for order ${payload.id}`;
  say("shipping", `shipped order ${payload.id}, a ${payload.item}`);
}, { name: "shipping", retry: { maxAttempts: 2 } });

let lastId = 0;
async function checkout(name: string, item: string, countries: string[]): Promise<void> {
  for (const country of countries) {
    const [id, start] = [++lastId, Date.now()];
    await broker.publish("orders", { id, item, country });
    const waited = Date.now() - start;
    say(name, `placed order ${id}${waited > 30 ? `, after waiting ${waited} ms for room` : ""}`);
  }
}

console.log("Two checkouts publish 8 orders to a topic with room for 4.");
console.log("Billing is fast, email is flaky, and shipping is slow, so the checkouts will wait.\n");
bill();
await Promise.all([
  checkout("web", "lamp", ["FR", "JP", "FR", "JP"]),
  checkout("app", "kettle", ["JP", "AQ", "FR", "FR"]),
]);
await broker.drain();

console.log("\nEverything is settled, and the order that could not be shipped is not lost:\n");
for (const { message, subscription, error } of await broker.deadLetters.list()) {
  say("letter", `order ${message.payload.id}, for ${subscription}: ${error}`);
}

console.log("\nWe add the route and redrive the letter. Only shipping sees it again.\n");
routes.add("AQ");
await broker.deadLetters.redrive();
await broker.drain();

const { topics, deadLetters } = await broker.stats();
console.log(`\nIn the end, with ${deadLetters} dead letters left:\n`);
console.table(
  Object.fromEntries(topics[0]!.subscriptions.map((entry) => [entry.name, entry])),
  ["acknowledged", "retried", "deadLettered", "lag"],
);
