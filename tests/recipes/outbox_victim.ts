// Takes orders and relays their messages until it is killed. It kills itself the `count`th time
// that it passes `point`. With the point "finish" it only empties the outbox.

import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { turn, until } from "../support/waiting.ts";
import { importRecipe } from "./source.ts";

const { openOutbox } = await importRecipe("recipes", "An outbox");
const [dir, point, count] = Deno.args;
let left = Number(count);

function passing(here) {
  if (here === point && --left === 0) Deno.kill(Deno.pid, "SIGKILL");
}

using db = new DatabaseSync(`${dir}/app.db`);
db.exec("CREATE TABLE IF NOT EXISTS orders (id TEXT)");
await using broker = new Broker({ engine: sqlite(`${dir}/store.db`) });
await broker.createTopic("orders", { capacity: Infinity });
await broker.createGroup("shipping", "orders");

const outbox = openOutbox(db, {
  async publish(...args) {
    await broker.publish(...args);
    passing("published");
  },
});

function takeOrder(end) {
  const id = crypto.randomUUID();
  db.exec("BEGIN");
  db.prepare("INSERT INTO orders VALUES (?)").run(id);
  outbox.add("orders", id);
  passing("added");
  db.exec(end);
  passing(end);
}

const stop = new AbortController();
if (point !== "finish") takeOrder("COMMIT");
const relay = outbox.relay(stop.signal);
console.log("working");
for (let n = 0; point !== "finish"; n++) {
  takeOrder(n % 4 === 3 ? "ROLLBACK" : "COMMIT");
  await turn();
}
await until(() => !db.prepare("SELECT * FROM outbox").get());
stop.abort();
await relay;
