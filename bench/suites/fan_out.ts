// One publisher and many subscribers. Figures count deliveries: messages times subscribers.

import { EventEmitter, on } from "node:events";
import { Broker } from "@sluice/broker";
import { scaled } from "../flags.ts";
import type { Goal, Job, Payload, Row, Trials } from "../row.ts";
import { expect, millions, nextTurn, payloads, RATIO_ONLY, readAll } from "../row.ts";
import { times, timesTheBest } from "../row.ts";

const CAPACITY = 1024;
const DELIVERIES = scaled(5_000_000);

/** Whether a publisher awaits each message, or sends a capacity's worth before it waits. */
type Habit = "awaited" | "bursts";

function open(partitions = 1): Broker<{ t: Payload }> {
  return new Broker({ defaults: { capacity: CAPACITY, partitions } });
}

async function publishEach(broker: Broker<{ t: Payload }>, count: number): Promise<void> {
  for (let n = 0; n < count; n++) await broker.publish("t", { n });
}

export function loops(subscribers: number, habit: Habit): Job {
  return (count) => {
    const broker = open();
    const sources = times(subscribers, () => broker.subscribe("t"));
    return async () => {
      const reads = sources.map((source) => readAll(source, count, ({ payload }) => payload.n));
      if (habit === "awaited") await publishEach(broker, count);
      else await broker.publishAll("t", payloads(count));
      await Promise.all(reads);
    };
  };
}

export const loopWithAck: Job = (count) => {
  const broker = open();
  const source = broker.subscribe("t");
  return async () => {
    const reading = readAll(source, count, (message) => {
      message.ack();
      return message.payload.n;
    });
    await publishEach(broker, count);
    await reading;
  };
};

const loopOverPartitions: Job = (count) => {
  const broker = open(4);
  const source = broker.subscribe("t");
  // There is an order only within each partition.
  const newest = times(4, () => -1);
  const read = async (): Promise<void> => {
    let seen = 0;
    for await (const { partition, payload } of source) {
      expect(payload.n > newest[partition]!, true);
      newest[partition] = payload.n;
      seen++;
      if (seen === count) break;
    }
    expect(seen, count);
    expect(newest.includes(-1), false);
  };
  return () => Promise.all([read(), publishEach(broker, count)]);
};

// Handlers count what comes in order, since the broker would catch a throw and retry.
export function handler(kind: "sync" | "async"): Job {
  return (count) => {
    const broker = open();
    let seen = 0;
    let inOrder = 0;
    const handle = ({ payload }: { payload: Payload }): void => {
      if (payload.n === seen) inOrder++;
      seen++;
    };
    // deno-lint-ignore require-await -- The promise is what is measured.
    const handleAsync = async (message: { payload: Payload }): Promise<void> => handle(message);
    broker.subscribe("t", kind === "sync" ? handle : handleAsync);
    return async () => {
      await publishEach(broker, count);
      await broker.close();
      expect(seen, count);
      expect(inOrder, count);
    };
  };
}

export const handlerByKey: Job = (count) => {
  const keys = 100;
  const broker = open();
  const names = times(keys, String);
  const next = times(keys, (key) => key);
  let inOrder = 0;
  broker.subscribe("t", ({ payload: { n } }) => {
    if (next[n % keys] === n) inOrder++;
    next[n % keys] = n + keys;
  }, { order: "key" });
  return async () => {
    for (let n = 0; n < count; n++) await broker.publish("t", { n }, { key: names[n % keys] });
    await broker.close();
    expect(inOrder, count);
  };
};

export function batches(subscribers: number): Job {
  return (count) => {
    const broker = open();
    const sources = times(subscribers, () => broker.subscribe("t"));
    return async () => {
      const reads = sources.map(async (source) => {
        let next = 0;
        for await (const batch of source.batches({ size: CAPACITY })) {
          for (const { payload } of batch) {
            expect(payload.n, next);
            next++;
          }
          if (next === count) break;
        }
        expect(next, count);
      });
      await broker.publishAll("t", payloads(count));
      await Promise.all(reads);
    };
  };
}

/** Returns a bounded hub, its subscriptions, and a program that publishes to it in bursts. */
async function openEffect(subscribers: number, count: number) {
  const { Effect, PubSub, Scope } = await import("effect");
  const hub = Effect.runSync(PubSub.bounded<Payload>(CAPACITY));
  const subscribe = Scope.provide(PubSub.subscribe(hub), Scope.makeUnsafe());
  const subscriptions = times(subscribers, () => Effect.runSync(subscribe));
  const bursts = Effect.gen(function* () {
    for (let first = 0; first < count; first += CAPACITY) {
      const end = Math.min(first + CAPACITY, count);
      const burst: Payload[] = [];
      for (let n = first; n < end; n++) burst.push({ n });
      yield* PubSub.publishAll(hub, burst);
    }
  });
  return { hub, subscriptions, bursts };
}

function effect(subscribers: number, habit: Habit): Job {
  return async (count) => {
    const { Effect, PubSub, Stream } = await import("effect");
    const { hub, subscriptions, bursts } = await openEffect(subscribers, count);
    const sources = subscriptions.map((one) =>
      Stream.toAsyncIterable(Stream.fromSubscription(one))
    );
    const awaitEach = async (): Promise<void> => {
      for (let n = 0; n < count; n++) {
        const payload = { n };
        const accepted = await PubSub.publishUnsafe(hub, payload);
        // A full hub refuses the message. Only then is a fiber started, to wait for room.
        if (!accepted) await Effect.runPromise(PubSub.publish(hub, payload));
      }
    };
    return async () => {
      const reads = sources.map((source) => readAll(source, count, ({ n }) => n));
      if (habit === "awaited") await awaitEach();
      else await Effect.runPromise(bursts);
      await Promise.all(reads);
    };
  };
}

function effectBatches(subscribers: number): Job {
  return async (count) => {
    const { Effect, PubSub } = await import("effect");
    const { subscriptions, bursts } = await openEffect(subscribers, count);
    const readers = subscriptions.map((subscription) =>
      Effect.gen(function* () {
        let next = 0;
        while (next < count) {
          for (const { n } of yield* PubSub.takeAll(subscription)) {
            expect(n, next);
            next++;
          }
        }
      })
    );
    return () => Effect.runPromise(Effect.all([...readers, bursts], { concurrency: "unbounded" }));
  };
}

function webStreams(subscribers: number, habit: Habit): Job {
  const burst = habit === "awaited" ? 1 : CAPACITY;
  return (count) => {
    const limit = { highWaterMark: CAPACITY };
    const pipes = times(subscribers, () => new TransformStream<Payload>({}, undefined, limit));
    const writers = pipes.map(({ writable }) => writable.getWriter());
    return async () => {
      const reads = pipes.map(({ readable }) => readAll(readable, count, ({ n }) => n));
      for (let n = 0; n < count; n++) {
        const payload = { n };
        const waits = (n + 1) % burst === 0 || n + 1 === count;
        for (const writer of writers) {
          const written = writer.write(payload);
          if (waits) await written;
        }
      }
      await Promise.all(reads);
    };
  };
}

/** A source without back-pressure: its publisher decides when to let subscribers run. */
interface Emitter<T> {
  sources: AsyncIterable<T>[];
  emit(payload: Payload): unknown;
  numberOf(item: T): number;
}

async function emitAll<T>(emitter: Emitter<T>, count: number, habit: Habit): Promise<void> {
  const { sources, emit, numberOf } = emitter;
  const reads = sources.map((source) => readAll(source, count, numberOf));
  if (habit === "awaited") {
    for (let n = 0; n < count; n++) await emit({ n });
  } else {
    for (let n = 0; n < count; n++) {
      emit({ n });
      if ((n + 1) % CAPACITY === 0) await nextTurn();
    }
  }
  await Promise.all(reads);
}

function nodeEvents(subscribers: number, habit: Habit): Job {
  return (count) => {
    const events = new EventEmitter().setMaxListeners(0);
    const emitter: Emitter<Payload[]> = {
      sources: times(subscribers, () => on(events, "t")),
      emit: (payload) => events.emit("t", payload),
      numberOf: (args) => args[0]!.n,
    };
    return () => emitAll(emitter, count, habit);
  };
}

function itPushable(subscribers: number, habit: Habit): Job {
  return async (count) => {
    const { pushable } = await import("it-pushable");
    const sources = times(subscribers, () => pushable<Payload>({ objectMode: true }));
    const emitter: Emitter<Payload> = {
      sources,
      emit(payload): void {
        for (const source of sources) source.push(payload);
      },
      numberOf: ({ n }) => n,
    };
    return () => emitAll(emitter, count, habit);
  };
}

function emittery(subscribers: number, habit: Habit): Job {
  return async (count) => {
    const { default: Emittery } = await import("emittery");
    const events = new Emittery<{ t: Payload }>();
    const emitter: Emitter<{ data: Payload }> = {
      sources: times(subscribers, () => events.events("t")),
      emit: (payload) => events.emit("t", payload),
      numberOf: ({ data }) => data.n,
    };
    return () => emitAll(emitter, count, habit);
  };
}

/** The least that a `for await` can cost: no queue, no publisher, no promise but its own. */
function bare(subscribers: number): Job {
  const counter = (): AsyncIterable<Payload> => {
    let n = 0;
    const next = () => Promise.resolve({ value: { n: n++ }, done: false });
    return { [Symbol.asyncIterator]: () => ({ next }) };
  };
  return (count) => () =>
    Promise.all(times(subscribers, () => readAll(counter(), count, ({ n }) => n)));
}

/**
 * The least that the API's guarantees cost, with no broker: an awaited receipt, a message that is
 * kept while it is in hand, and a reading of the clock for every seventh, so that timers get to run.
 */
function noBroker(subscribers: number): Job {
  return (count) => async () => {
    const id = "id";
    const topic = "t";
    const partition = 0;
    const timestamp = Date.now();
    const headers = {};
    const log = new Array<Payload>(CAPACITY);
    const publish = (payload: Payload) => {
      log[payload.n % CAPACITY] = payload;
      return Promise.resolve({ id, topic, partition, offset: payload.n, timestamp });
    };
    const inHand = new Array(subscribers).fill(undefined);
    let untilReading = 0;
    const subscribe = (index: number) => {
      let offset = -1;
      const next = () => {
        if (untilReading-- === 0) {
          untilReading = 6;
          expect(Date.now() > 0, true);
        }
        offset++;
        const value = inHand[index] = {
          id,
          topic,
          partition,
          offset,
          timestamp,
          key: id,
          headers,
          payload: log[offset % CAPACITY]!,
          attempt: 1,
          skipped: 0,
        };
        return Promise.resolve({ value, done: false });
      };
      return { [Symbol.asyncIterator]: () => ({ next }) };
    };
    // Each takes one microtask a message, so the publisher stays one ahead.
    const publishing = (async () => {
      for (let n = 0; n < count; n++) await publish({ n });
    })();
    await Promise.all(times(subscribers, (i) => readAll(subscribe(i), count, (m) => m.payload.n)));
    await publishing;
  };
}

function peers(subscribers: number, habit: Habit): Trials {
  const count = DELIVERIES / subscribers;
  const fast = {
    "Effect": effect(subscribers, habit),
    "node:events": nodeEvents(subscribers, habit),
    "it-pushable": itPushable(subscribers, habit),
  };
  // These take several times as long for each message, so they get a shorter run.
  const slow = {
    "Emittery": emittery(subscribers, habit),
    "Web Streams": webStreams(subscribers, habit),
  };
  return { ...millions(count, fast, subscribers), ...millions(count / 10, slow, subscribers) };
}

function awaitedRow(work: string, subscribers: number, ratio: number): Row {
  const count = DELIVERIES / subscribers;
  const limits = {
    "(no broker)": noBroker(subscribers),
    "(bare iterator)": bare(subscribers),
  };
  return {
    work,
    unit: "M/s",
    ours: millions(count, { Sluice: loops(subscribers, "awaited") }, subscribers),
    peers: { ...peers(subscribers, "awaited"), ...millions(count, limits, subscribers) },
    goal: timesTheBest(ratio),
    charted: true,
  };
}

function burstsRow(work: string, subscribers: number): Row {
  return {
    work,
    unit: "M/s",
    ours: millions(DELIVERIES / subscribers, { Sluice: loops(subscribers, "bursts") }, subscribers),
    peers: peers(subscribers, "bursts"),
    goal: RATIO_ONLY,
  };
}

/** The plain loop runs again in each row, so that both sides of a ratio meet the same noise. */
function besidePlainLoop(work: string, job: Job, goal: Goal): Row {
  const jobs = { "Sluice": job, "plain loop": loops(1, "awaited") };
  return { work, unit: "M/s", ours: millions(DELIVERIES, jobs), goal };
}

export const rows: Row[] = [
  awaitedRow("1 subscriber", 1, 1),
  awaitedRow("10 subscribers", 10, 1.3),
  awaitedRow("1,000 subscribers", 1000, 1.5),
  burstsRow("`publishAll` to 1 loop", 1),
  burstsRow("`publishAll` to 10 loops", 10),
  {
    work: "`publishAll` to 10 readers of batches",
    unit: "M/s",
    ours: millions(scaled(1_000_000), { Sluice: batches(10) }, 10),
    peers: millions(scaled(1_000_000), { Effect: effectBatches(10) }, 10),
    goal: timesTheBest(0.6),
  },
  besidePlainLoop("A handler", handler("sync"), timesTheBest(0.8)),
  besidePlainLoop("An async handler", handler("async"), RATIO_ONLY),
  besidePlainLoop("A loop that calls `ack()`", loopWithAck, timesTheBest(0.8)),
  besidePlainLoop("A loop over 4 partitions", loopOverPartitions, timesTheBest(0.8)),
  besidePlainLoop("A loop fed by `publishAll`", loops(1, "bursts"), timesTheBest(0.8)),
  besidePlainLoop("A handler by 100 keys", handlerByKey, timesTheBest(0.5)),
];
