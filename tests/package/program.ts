// What a user would write. `.ci/consumers` runs it from outside the checkout, on each runtime.

import { after, Broker, select } from "@sluice/broker";
import { Channel } from "@sluice/broker/channel";
import type { Engine } from "@sluice/broker";

/** Throws unless the broker keeps its promises on `engine`. */
export async function exercise(engine?: Engine): Promise<string> {
  const broker = new Broker<{ orders: { id: number; at: Date } }>({
    engine,
    defaults: { capacity: 8 },
    onEvent() {},
  });
  const shipped: number[] = [];
  broker.subscribe("orders", ({ payload, attempt }) => {
    if (payload.id === 13 || payload.id % 10 === 0 && attempt === 1) throw new Error("jam");
    shipped.push(payload.at.getTime());
  }, { group: "shipping", retry: { minTimeout: 1, maxAttempts: 2 } });
  const totals = new Channel<number>();
  const orders = broker.subscribe("orders");
  (async () => {
    let total = 0;
    for await (const { payload } of orders) total += payload.id;
    await totals.send(total);
  })();

  const ids = Array.from({ length: 100 }, (_, id) => id);
  await broker.publishAll("orders", ids.map((id) => ({ id, at: new Date(id) })), {
    key: () => "a\0",
  });
  await broker.drain();
  const letters = (await broker.deadLetters.list()).map((
    { message },
  ) => [message.payload.id, message.key]);
  await broker.close();
  const { value: total } = await select({ totals, late: after(5000) });

  const [actual, expected] = [[shipped, letters, total], [ids.filter((id) => id !== 13), [[
    13,
    "a\0",
  ]], 4950]]
    .map((outcome) => JSON.stringify(outcome));
  if (actual !== expected) throw new Error(`Expected ${expected}, got ${actual}`);
  return "passed";
}

/** Throws unless a timer gets through a flood. */
export async function flood(): Promise<string> {
  const broker = new Broker();
  broker.subscribe("t", () => {});
  let fired = false;
  setTimeout(() => fired = true, 10);
  for (const giveUp = Date.now() + 10_000; !fired; await broker.publish("t", 0)) {
    if (Date.now() > giveUp) throw new Error("The timer was starved");
  }
  await broker.close();
  return "passed";
}

/** Throws unless a group's jobs keep their fate. `crash` returns an engine on a copy of the store. */
export async function restart(engine: Engine, crash: () => Engine): Promise<string> {
  const options = { group: "g", order: "none", ack: "manual" } as const;
  let broker = new Broker({ engine });
  await broker.createGroup("g", ["jobs", "old"], { order: "none" });
  await broker.publishAll("jobs", ["later", "held", "done"]);
  await broker.createGroup("g", "jobs");
  const jobs = broker.subscribe("jobs", options);
  (await jobs.receive())!.nack("why", { delay: 3_600_000 });
  await jobs.receive();
  (await jobs.receive())!.ack();
  const attempts: string[] = [];
  for (let crashes = 0; crashes < 3; crashes++) {
    await broker.publish("other", "commits the acks too");
    const copy = crash();
    await broker.close({ timeout: 0 });
    broker = new Broker({ engine: copy });
    const { payload, attempt } = (await broker.subscribe("jobs", options).receive())!;
    attempts.push(`${payload} ${attempt}`);
  }
  await broker.deleteGroup("g");
  await broker.deleteTopic("jobs");
  await broker.close({ timeout: 0 });
  if (attempts.join() !== "held 1,held 2,held 3") throw new Error(`Got ${attempts}`);
  return "passed";
}

/**
 * Throws unless a broker takes over from one that dies, and from one that closes. `startHolder`
 * runs `hold` in another process, and resolves with the way to kill it.
 */
export async function share(
  engine: () => Engine,
  startHolder: () => Promise<() => void>,
): Promise<string> {
  const publisher = new Broker<{ jobs: number }>({ engine: engine() });
  const worker = new Broker<{ jobs: number }>({ engine: engine() });
  await publisher.createGroup("g", "jobs");
  await publisher.publishAll("jobs", [0, 1]);
  const kill = await startHolder();
  const log: (number | string)[] = [];
  const member = worker.subscribe("jobs", ({ payload }) => log.push(payload), { group: "g" });
  await publisher.publish("jobs", 2);
  // This is time enough to take the partition, if a living broker were taken for dead.
  await select({ waited: after(1200) });
  log.push("killed");
  kill();
  await member.drain();

  publisher.subscribe("jobs", ({ payload }) => log.push(`then ${payload}`), { group: "g" });
  await worker.close();
  await publisher.publish("jobs", 3);
  await publisher.close();
  if (log.join() !== "killed,0,1,2,then 3") throw new Error(`Got ${log}`);
  return "passed";
}

/** Resolves once it has a message of `share` in hand. It never settles that. */
export async function hold(engine: Engine): Promise<void> {
  await new Broker({ engine }).subscribe("jobs", { group: "g" }).receive();
}
