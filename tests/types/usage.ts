// Never run, only type-checked. Each expected error fails the check if it goes away.

// deno-lint-ignore-file no-import-prefix -- the package itself must not map OpenTelemetry
import * as api from "npm:@opentelemetry/api@1.10.0";
import * as olderApi from "npm:@opentelemetry/api@1.9.0";
import { after, Broker, Channel, select, trySelect } from "@sluice/broker";
import type { ChannelReceiveOptions, ChannelSendOptions, Message } from "@sluice/broker";
import type * as channels from "@sluice/broker/channel";
import { openTelemetry } from "@sluice/broker/otel";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends (<T>() => T extends B ? 1 : 2) ? true
  : false;
/** `is<T>()(value)` compiles only if `value` is exactly a `T`. */
declare function is<T>(): <V>(
  value: V,
  ...mismatch: Same<T, V> extends true ? [] : [never]
) => void;

interface Topics {
  "orders.new": { id: number };
  "orders.paid": { amount: bigint };
  logs: string;
  [room: `room.${string}`]: string[];
}
const broker = new Broker<Topics>({ topics: { logs: { capacity: 1 }, "room.a": {} } });

// @ts-expect-error: the helper itself has to be able to fail
is<string>()(1);
// @ts-expect-error: no such topic
new Broker<Topics>({ topics: { log: {} } });
// @ts-expect-error: no such topic
broker.publish("order", { id: 1 });
// @ts-expect-error: another topic's payload
broker.publish("logs", { id: 1 });
// @ts-expect-error: another topic's payload
broker.publishAll("room.a", ["text"]);
// @ts-expect-error: no such topic
broker.subscribe(["logs", "log"]);
// @ts-expect-error: concurrency needs a handler
broker.subscribe("logs", { concurrency: 2 });
// @ts-expect-error: a subscription with a handler cannot be read
broker.subscribe("logs", () => {}).receive();

broker.publishAll("orders.new", [{ id: 1 }], { key: (order) => `${order.id}` });
broker.subscribe(`room.${Date.now()}`, ({ payload }) => is<string[]>()(payload));

for await (const message of broker.subscribe(["logs", "orders.new"])) {
  if (message.topic === "logs") is<string>()(message.payload);
  else is<{ id: number }>()(message.payload);
}
for await (const { topic } of broker.subscribe({ match: "orders.*" })) {
  is<"orders.new" | "orders.paid">()(topic);
}
for await (const batch of broker.subscribe("logs").batches({ size: 2 })) {
  is<string>()(batch[0]!.payload);
  // @ts-expect-error: a batch is settled whole
  batch[0]!.ack();
}
for await (const { payload } of new Broker().subscribe("anything")) is<unknown>()(payload);

const scheduled = await broker.schedule("logs", "text", { at: new Date(), id: "id", key: "k" });
is<"logs">()(scheduled.topic);
is<number>()(scheduled.at);
is<boolean>()(await broker.unschedule(scheduled.topic, scheduled.id));
broker.schedule("room.a", [], { delay: 1, headers: { a: "b" }, idempotencyKey: undefined });
// @ts-expect-error: another topic's payload
broker.schedule("logs", { id: 1 }, { delay: 1 });
// @ts-expect-error: it needs a time
broker.schedule("logs", "text");
// @ts-expect-error: a time is not text
broker.schedule("logs", "text", { at: "tomorrow" });
// @ts-expect-error: it never waits for room
broker.schedule("logs", "text", { delay: 1, wait: false });
// @ts-expect-error: no such topic
broker.unschedule("log", "id");

new Broker<Topics>({ maxScheduled: 1, topics: { logs: { idempotency: { age: 1, keys: 1 } } } });
is<true | undefined>()((await broker.publish("logs", "text", { idempotencyKey: "k" })).duplicate);
broker.publishAll("orders.new", [{ id: 1 }], { idempotencyKey: (order) => `${order.id}` });
// @ts-expect-error: one key for all would store only the first
broker.publishAll("logs", ["a", "b"], { idempotencyKey: "k" });
// @ts-expect-error: a key is text
broker.publish("logs", "text", { idempotencyKey: 1 });

is<Promise<void>[]>()([broker.pause("g"), broker.resume("g"), broker.seek("g", "latest")]);
broker.seek("g", { after: "id" }, { topic: "room.a" });
// @ts-expect-error: not a position
broker.seek("g", "first");
// @ts-expect-error: no such topic
broker.seek("g", new Date(), { topic: "log" });
for (const { message, error, retryAt } of await broker.pending({ subscription: "g", limit: 1 })) {
  if (message.topic === "logs") is<string>()(message.payload);
  is<unknown>()(error);
  is<number | null>()(retryAt);
  // @ts-expect-error: it is only for looking at
  message.ack();
}
for (const topic of (await broker.stats()).topics) {
  is<number>()(topic.scheduled);
  is<boolean>()(topic.subscriptions[0]!.paused);
  is<number | null>()(topic.subscriptions[0]!.oldestAt);
}
is<number>()(await broker.deadLetters.redrive({ topic: "logs", limit: 1 }));
is<number>()(await broker.deadLetters.remove({ limit: 1 }));

const numbers = new Channel<number>();
const picked = await select({
  log: broker.subscribe("logs"),
  number: numbers,
  sent: numbers.sendCase(1),
  date: Promise.resolve(new Date()),
  stop: AbortSignal.abort(),
  idle: after(1),
  off: null,
});
is<"log" | "number" | "sent" | "date" | "stop" | "idle">()(picked.key);
if (picked.key === "log" && !picked.done) is<string>()(picked.value.payload);
if (picked.key === "number") is<number | undefined>()(picked.value);
if (picked.key === "date") is<Date>()(picked.value);

// @ts-expect-error: not a case
select({ text: "text" });
// @ts-expect-error: a promise cannot be polled
trySelect({ date: Promise.resolve(new Date()) });
// @ts-expect-error: not this channel's type
numbers.sendCase("1");

const stop = new AbortController();
const sendOptions: ChannelSendOptions & channels.ChannelSendOptions = { signal: stop.signal };
const receiveOptions: ChannelReceiveOptions & channels.ChannelReceiveOptions = {};
numbers.send(1, sendOptions);
numbers.receive(receiveOptions);
numbers.send(1, stop);
numbers.receive(stop);
select({ numbers }, stop);
broker.publish("logs", "text", stop);
broker.subscribe("logs").receive(stop);
broker.drain(stop);
// @ts-expect-error: a signal goes inside the options
numbers.receive(stop.signal);

// The compiler cannot see that a spread leaves the verdicts behind.
declare const received: Message<string>;
({ ...received, payload: 1 }) satisfies Message<number>;

new Broker({ telemetry: openTelemetry(api) });
openTelemetry(olderApi);
// @ts-expect-error: it takes the whole module
openTelemetry(api.trace);
