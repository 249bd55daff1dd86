// One publisher and many subscribers. Figures count deliveries: messages times subscribers.

import { EventEmitter, on } from "node:events";
import { Broker, type HandlerOptions } from "@sluice/broker";
import type { Payload, Row } from "../row.ts";
import { expect, type Job, payloads, rate, readAll, times, timesTheBest } from "../row.ts";

const CAPACITY = 1024;

const open = (): Broker<{ t: Payload }> => new Broker({ defaults: { capacity: CAPACITY } });

function sluice(subscribers: number): Job {
  return (count) => {
    const broker = open();
    const sources = times(subscribers, () => broker.subscribe("t"));
    return async () => {
      const reads = sources.map((source) => readAll(source, count, ({ payload }) => payload.n));
      for (let n = 0; n < count; n++) await broker.publish("t", { n });
      await Promise.all(reads);
    };
  };
}

function effect(subscribers: number): Job {
  return async (count) => {
    const { Effect, PubSub, Scope, Stream } = await import("effect");
    const hub = await Effect.runPromise(PubSub.bounded<Payload>(CAPACITY));
    const subscribe = Scope.provide(PubSub.subscribe(hub), Scope.makeUnsafe());
    const sources = times(subscribers, () => Stream.fromSubscription(Effect.runSync(subscribe)));
    return () =>
      Promise.all([
        ...sources.map((source) => readAll(Stream.toAsyncIterable(source), count, ({ n }) => n)),
        Effect.runPromise(Effect.gen(function* () {
          for (let n = 0; n < count; n++) yield* PubSub.publish(hub, { n });
        })),
      ]);
  };
}

function webStreams(subscribers: number): Job {
  return (count) => {
    const limit = { highWaterMark: CAPACITY };
    const pipes = times(subscribers, () => new TransformStream<Payload>({}, undefined, limit));
    const writers = pipes.map(({ writable }) => writable.getWriter());
    return async () => {
      const reads = pipes.map(({ readable }) => readAll(readable, count, ({ n }) => n));
      for (let n = 0; n < count; n++) {
        const payload = { n };
        for (const writer of writers) await writer.write(payload);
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

/** The best of three habits: await each emit, pause after each capacity's worth, or never wait. */
async function emitted<T>(total: number, create: () => Emitter<T>): Promise<number> {
  const rates: number[] = [];
  for (const burst of [1, CAPACITY, Infinity]) {
    const job: Job = (count) => async () => {
      const { sources, emit, numberOf } = create();
      const reads = sources.map((source) => readAll(source, count, numberOf));
      for (let n = 0; n < count; n++) {
        const sent = emit({ n });
        if (burst === 1) await sent;
        else if ((n + 1) % burst === 0) await new Promise((resolve) => setImmediate(resolve));
      }
      await Promise.all(reads);
    };
    // An unbounded queue can be slow to shift, so that habit gets a shorter run.
    rates.push(await rate(burst === Infinity ? Math.min(total, 20_000) : total, job));
  }
  return Math.max(...rates);
}

/** The least that a `for await` can cost: no queue, no publisher, no promise but its own. */
function bare(subscribers: number): Job {
  const counter = (): AsyncIterable<Payload> => {
    let n = 0;
    const next = () => Promise.resolve({ value: { n: n++ }, done: false });
    return { [Symbol.asyncIterator]: () => ({ next }) };
  };
  return (count) => () =>
    Promise.all(times(subscribers, () => readAll(counter(), count, (p) => p.n)));
}

/** The least that the API can cost: an awaited receipt and a message each, and no broker. */
function objectsAlone(subscribers: number): Job {
  return (count) => async () => {
    const [id, topic, partition, timestamp, headers] = ["id", "t", 0, Date.now(), {}];
    const log = new Array<Payload>(CAPACITY);
    const publish = (payload: Payload) => {
      log[payload.n % CAPACITY] = payload;
      return Promise.resolve({ id, topic, partition, offset: payload.n, timestamp });
    };
    const subscribe = (offset = -1) => {
      const next = () => {
        const payload = log[++offset % CAPACITY]!;
        const value = {
          id,
          topic,
          partition,
          offset,
          timestamp,
          key: id,
          headers,
          payload,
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
    await Promise.all(times(subscribers, () => readAll(subscribe(), count, (m) => m.payload.n)));
    await publishing;
  };
}

function loops(work: string, subscribers: number, ratio: number): Row {
  const count = 5_000_000 / subscribers;
  const trials: Row["ours"] = {
    "Sluice": () => rate(count, sluice(subscribers)),
    "Effect": () => rate(count, effect(subscribers)),
    "node:events": () => {
      return emitted<Payload[]>(count, () => {
        const emitter = new EventEmitter().setMaxListeners(0);
        const sources = times(subscribers, () => on(emitter, "t"));
        return { sources, emit: (payload) => emitter.emit("t", payload), numberOf: (a) => a[0]!.n };
      });
    },
    "it-pushable": async () => {
      const { pushable } = await import("it-pushable");
      return await emitted<Payload>(count / 10, () => {
        const sources = times(subscribers, () => pushable<Payload>({ objectMode: true }));
        const emit = (payload: Payload) => sources.forEach((source) => source.push(payload));
        return { sources, emit, numberOf: ({ n }) => n };
      });
    },
    "Emittery": async () => {
      const { default: Emittery } = await import("emittery");
      return await emitted<{ data: Payload }>(count / 10, () => {
        const emitter = new Emittery<{ t: Payload }>();
        const sources = times(subscribers, () => emitter.events("t"));
        return {
          sources,
          emit: (payload) => emitter.emit("t", payload),
          numberOf: (e) => e.data.n,
        };
      });
    },
    "Web Streams": () => rate(count / 10, webStreams(subscribers)),
    "(objects alone)": () => rate(count, objectsAlone(subscribers)),
    "(bare iterator)": () => rate(count, bare(subscribers)),
  };
  return {
    work,
    unit: "M/s",
    ours: millions(trials, subscribers),
    goal: timesTheBest(ratio),
    charted: true,
  };
}

function millions(trials: Row["ours"], subscribers: number): Row["ours"] {
  return Object.fromEntries(
    Object.entries(trials).map((
      [name, run],
    ) => [name, async () => await run() * subscribers / 1e6]),
  );
}

const sluiceBatches: Job = (count) => {
  const broker = open();
  const sources = times(10, () => broker.subscribe("t"));
  return () =>
    Promise.all([
      ...sources.map(async (source) => {
        let next = 0;
        for await (const batch of source.batches({ size: CAPACITY })) {
          for (const { payload } of batch) expect(payload.n, next++);
          if (next === count) break;
        }
        expect(next, count);
      }),
      broker.publishAll("t", payloads(count)),
    ]);
};

const effectBatches: Job = async (count) => {
  const { Effect, PubSub, Scope } = await import("effect");
  const hub = await Effect.runPromise(PubSub.bounded<Payload>(CAPACITY));
  const subscribe = Scope.provide(PubSub.subscribe(hub), Scope.makeUnsafe());
  const readers = times(10, () => Effect.runSync(subscribe)).map((source) =>
    Effect.gen(function* () {
      for (let next = 0; next < count;) {
        for (const { n } of yield* PubSub.takeAll(source)) expect(n, next++);
      }
    })
  );
  const publisher = Effect.gen(function* () {
    for (let first = 0; first < count; first += CAPACITY) {
      const chunk: Payload[] = [];
      for (let n = first; n < Math.min(first + CAPACITY, count); n++) chunk.push({ n });
      yield* PubSub.publishAll(hub, chunk);
    }
  });
  return () => Effect.runPromise(Effect.all([...readers, publisher], { concurrency: "unbounded" }));
};

function handlers(keys: number, options: HandlerOptions): Job {
  const names = times(keys, String);
  return (count) => async () => {
    const broker = open();
    const next = times(keys, (key) => key);
    let inOrder = 0;
    broker.subscribe("t", ({ payload: { n } }) => {
      if (next[n % keys] === n) inOrder++;
      next[n % keys] = n + keys;
    }, options);
    for (let n = 0; n < count; n++) {
      await broker.publish("t", { n }, keys > 1 ? { key: names[n % keys] } : undefined);
    }
    await broker.close();
    expect(inOrder, count);
  };
}

export const rows: Row[] = [
  loops("1 subscriber", 1, 1),
  loops("10 subscribers", 10, 1.3),
  loops("1,000 subscribers", 1000, 1.5),
  {
    work: "`publishAll` to 10 readers of batches",
    unit: "M/s",
    ours: millions({
      Sluice: () => rate(1_000_000, sluiceBatches),
      Effect: () => rate(1_000_000, effectBatches),
    }, 10),
    goal: timesTheBest(1.2),
  },
  {
    work: "1 handler",
    unit: "M/s",
    ours: millions({
      "by partition": () => rate(2_000_000, handlers(1, {})),
      "by key, 100 keys": () => rate(1_000_000, handlers(100, { order: "key" })),
    }, 1),
  },
];
