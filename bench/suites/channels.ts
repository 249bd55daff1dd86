import { EventEmitter, on } from "node:events";
import { Broker, Channel, select } from "@sluice/broker";
import { scaled } from "../flags.ts";
import type { Job, Payload, Row } from "../row.ts";
import { expect, millions, times, timesTheBest } from "../row.ts";

/** A library's channels, in the form that the jobs need. */
interface Library<C, R> {
  create(capacity: number): C;
  send(channel: C, payload: Payload): Promise<unknown>;
  receive(channel: C): Promise<R>;
  unwrap(received: R): Payload;
  /** Receives `count` values from whichever of eight channels has one. */
  merge(channels: C[], count: number, got: (payload: Payload) => void): Promise<void>;
}

const library = <C, R>(parts: Library<C, R>) => parts as Library<unknown, unknown>;

const LIBRARIES: Record<string, () => Promise<Library<unknown, unknown>>> = {
  "Sluice": () =>
    Promise.resolve(library({
      create: (capacity) => new Channel<Payload>({ capacity }),
      send: (channel, payload) => channel.send(payload),
      receive: (channel) => channel.receive(),
      unwrap: (payload) => payload,
      async merge([a, b, c, d, e, f, g, h], count, got): Promise<void> {
        for (let n = 0; n < count; n++) got((await select({ a, b, c, d, e, f, g, h })).value!);
      },
    })),
  "@prelude/channel": async () => {
    const { Channel, selectNext } = await import("@prelude/channel");
    return library({
      create: (capacity) => new Channel<Payload>(capacity),
      send: (channel, payload) => channel.write(payload),
      receive: (channel) => channel.next(),
      unwrap: ({ value }) => value,
      async merge(channels, count, got): Promise<void> {
        for (let n = 0; n < count; n++) got((await selectNext(...channels)).value as Payload);
      },
    });
  },
  "@thi.ng/csp": async () => {
    const { channel, select } = await import("@thi.ng/csp");
    return library({
      // It has no rendezvous, but with one slot a write resolves only once it is read.
      create: (capacity) => channel<Payload>(capacity || 1),
      send: (channel, payload) => channel.write(payload),
      receive: (channel) => channel.read(),
      unwrap: (payload) => payload!,
      async merge([first, ...rest], count, got): Promise<void> {
        for (let n = 0; n < count; n++) got((await select(first!, ...rest))[0]!);
      },
    });
  },
  "ts-chan": async () => {
    const { Chan, Select, recv } = await import("ts-chan");
    return library({
      // Its "unsafe" mode never yields to the event loop, and is much the faster one.
      create: (capacity) => new Chan<Payload>(capacity).setUnsafe(true),
      send: (channel, payload) => channel.send(payload),
      receive: (channel) => channel.recv(),
      unwrap: ({ value }) => value!,
      async merge(channels, count, got): Promise<void> {
        const selection = new Select(channels.map((channel) => recv(channel))).setUnsafe(true);
        for (let n = 0; n < count; n++) {
          const ready = await selection.wait();
          got(selection.recv(selection.cases[ready]!).value!);
        }
      },
    });
  },
};

type Work = (library: Library<unknown, unknown>) => Job;

function pipe(capacity: number): Work {
  return ({ create, send, receive, unwrap }) => (count) => async () => {
    const channel = create(capacity);
    const sending = (async () => {
      for (let n = 0; n < count; n++) await send(channel, { n });
    })();
    for (let n = 0; n < count; n++) expect(unwrap(await receive(channel)).n, n);
    await sending;
  };
}

const merged: Work = ({ create, send, merge }) => (count) => async () => {
  const channels = times(8, () => create(1024));
  const next = times(8, (index) => index);
  await Promise.all([
    ...channels.map(async (channel, index) => {
      for (let n = index; n < count; n += 8) await send(channel, { n });
    }),
    merge(channels, count, ({ n }) => {
      expect(n, next[n % 8]);
      next[n % 8] = n + 8;
    }),
  ]);
};

const pingPong: Work = ({ create, send, receive, unwrap }) => (count) => async () => {
  const ping = create(1024);
  const pong = create(1024);
  (async () => {
    for (let n = 0; n < count; n++) await send(pong, unwrap(await receive(ping)));
  })();
  for (let n = 0; n < count; n++) {
    await send(ping, { n });
    expect(unwrap(await receive(pong)).n, n);
  }
};

/** Ping-pong between two topics of any pub/sub that is read with `for await`. */
async function rally<T>(
  count: number,
  subscribe: (topic: "ping" | "pong") => AsyncIterable<T>,
  publish: (topic: "ping" | "pong", payload: Payload) => unknown,
  unwrap: (item: T) => Payload,
): Promise<void> {
  const pings = subscribe("ping");
  const pongs = subscribe("pong");
  (async () => {
    for await (const item of pings) publish("pong", unwrap(item));
  })();
  let n = 0;
  publish("ping", { n });
  for await (const item of pongs) {
    expect(unwrap(item).n, n);
    n++;
    if (n === count) break;
    publish("ping", { n });
  }
  expect(n, count);
}

export const topicRally: Job = (count) => {
  const broker = new Broker<Record<string, Payload>>({ defaults: { capacity: 1024 } });
  return () =>
    rally(
      count,
      (topic) => broker.subscribe(topic),
      (topic, payload) => broker.publish(topic, payload),
      (message) => message.payload,
    );
};

const PEER_RALLIES: Record<string, Job> = {
  "(Effect)": async (count) => {
    const { Effect, PubSub, Scope, Stream } = await import("effect");
    const hub = () => Effect.runSync(PubSub.bounded<Payload>(1024));
    const hubs = { ping: hub(), pong: hub() };
    const subscribe = (topic: "ping" | "pong") =>
      Stream.toAsyncIterable(Stream.fromSubscription(
        Effect.runSync(Scope.provide(PubSub.subscribe(hubs[topic]), Scope.makeUnsafe())),
      ));
    // With one message in flight, a hub is never too full for `publishUnsafe`.
    return () => rally(count, subscribe, (t, p) => PubSub.publishUnsafe(hubs[t], p), (p) => p);
  },
  "node:events": (count) => {
    const emitter = new EventEmitter();
    return () => rally(count, (t) => on(emitter, t), (t, p) => emitter.emit(t, p), ([p]) => p);
  },
  "(it-pushable)": async (count) => {
    const { pushable } = await import("it-pushable");
    const queue = () => pushable<Payload>({ objectMode: true });
    const queues = { ping: queue(), pong: queue() };
    return () => rally(count, (t) => queues[t], (t, p) => queues[t].push(p), (p) => p);
  },
  "(Emittery)": async (count) => {
    const { default: Emittery } = await import("emittery");
    const emitter = new Emittery<{ ping: Payload; pong: Payload }>();
    return () =>
      rally(count, (t) => emitter.events(t), (t, p) => emitter.emit(t, p), (e) => e.data);
  },
};

function channels(name: string, ratio: number, total: number, work: Work): Row {
  const jobs: Record<string, Job> = {};
  for (const [contender, load] of Object.entries(LIBRARIES)) {
    let job: Job | undefined;
    jobs[contender] = async (count) => {
      // Loaded once, so that the timed run calls the functions that were warmed up.
      job ??= work(await load());
      return await job(count);
    };
  }
  const { Sluice, ...peers } = millions(scaled(total), jobs);
  return { work: name, unit: "M/s", ours: { Sluice: Sluice! }, peers, goal: timesTheBest(ratio) };
}

export const rows: Row[] = [
  channels("Send and receive, capacity 0", 1, 2_000_000, pipe(0)),
  channels("Send and receive, capacity 1,024", 1, 2_000_000, pipe(1024)),
  channels("`select` over 8 channels", 1.5, 600_000, merged),
  channels("Ping-pong between two channels", 1, 1_000_000, pingPong),
  {
    work: "Ping-pong between two topics",
    unit: "M/s",
    ours: millions(scaled(500_000), { Sluice: topicRally }),
    peers: millions(scaled(500_000), PEER_RALLIES),
    goal: timesTheBest(0.5),
  },
];
