// The simulated publishers. Each call gets a record in `world.publishes`, whose index is its payload.
// A record ends with a `receipt`, or as `refused` if it went nowhere, as a `duplicate` does too.

import { Broker, BrokerClosedError, TopicFullError } from "@sluice/broker";
import { assertEquals } from "@std/assert";
import { range } from "../support/data.ts";

export const TOPICS = ["t.a", "t.b"];
const KEYS = ["hot", "hot", "a", "b"];
const IDEMPOTENCY_KEYS = ["x", "x", "y", "z", "w"];
/** How many long bursts a run with large capacities has. */
const BURSTS = 3;

/** By partition count and key, where a message goes. `publishAll` does not tell. */
const PARTITION_OF = new Map();
for (const partitions of range(3, 1)) {
  await using broker = new Broker({ defaults: { partitions } });
  for (const key of KEYS) {
    PARTITION_OF.set(`${partitions}/${key}`, (await broker.publish("t", 0, { key })).partition);
  }
}

export class Publisher {
  /** The `publishAll` calls under way, by their controllers. */
  streams = new Set();
  #bursts = 0;

  constructor(world) {
    this.world = world;
  }

  /** Records a call that is about to be made. If it goes `once`, it has an idempotency key. */
  record(topic, keys = [undefined, ...KEYS], once = false) {
    const { random, publishes, options } = this.world;
    const { partitions } = options.topics[topic];
    // The model has to know which queue it waits in.
    const key = random.pick(once && partitions > 1 ? KEYS : keys);
    const publish = {
      payload: publishes.length,
      topic,
      key,
      partition: PARTITION_OF.get(`${partitions}/${key}`) ?? 0,
      idempotencyKey: once ? this.#idempotencyKey(topic) : undefined,
      called: this.world.moment(),
    };
    publishes.push(publish);
    return publish;
  }

  /** Often that of a call that is still under way. */
  #idempotencyKey(topic) {
    const { random } = this.world;
    const rival = random.pick(this.underWay().filter((publish) => publish.topic === topic));
    return rival && random.chance(0.6) ? rival.idempotencyKey : random.pick(IDEMPOTENCY_KEYS);
  }

  /** The calls with an idempotency key that are not known to have ended. */
  underWay() {
    return this.world.publishes.filter(({ idempotencyKey, receipt, refused, at = 0 }) =>
      idempotencyKey && !receipt && !refused && at <= Date.now()
    );
  }

  publish(topic = this.world.random.pick(TOPICS), keys?, once = false) {
    const { world, world: { random } } = this;
    const stop = new AbortController();
    const publish = Object.assign(this.record(topic, keys, once), { stop });
    world.broker.publish(topic, publish.payload, {
      key: publish.key,
      wait: !random.chance(0.1),
      signal: random.pick([stop.signal, once ? stop.signal : world.signal]),
      ...once && { idempotencyKey: publish.idempotencyKey },
    }).then((receipt) => {
      if (receipt.duplicate) return Object.assign(publish, { duplicate: receipt, refused: true });
      publish.receipt = receipt;
      publish.stored ??= world.moment();
    }, (error) => {
      publish.refused = true;
      this.#checkRefusal(error, stop, publish);
    });
  }

  /** `read` is whether any subscription will get the messages. */
  burst(read) {
    const { random, roomy, witness } = this.world;
    const topic = random.pick(TOPICS);
    const long = roomy && read && this.#bursts++ < BURSTS;
    const count = long ? 40 + random.below(120) : 1 + random.below(8);
    const keys = random.pick([["hot"], KEYS, undefined]);
    const once = witness !== undefined && !long && random.chance(0.3);
    if (random.chance(0.7)) this.#publishAll(topic, count, keys, once);
    else for (const _ of range(count)) this.publish(topic, keys, once);
  }

  /** An item gets its payload when it is pulled, and was accepted if another is asked for. */
  #publishAll(topic, count, keys, once) {
    const { world, world: { publishes } } = this;
    if (world.options.topics[topic].partitions > 1) keys ??= KEYS;
    const stop = new AbortController();
    const record = () => this.record(topic, keys ?? [undefined], once && world.random.chance(0.8));
    let last;
    function* payloads() {
      for (const _ of range(count)) {
        last = record();
        Object.assign(last, { stop, target: { topic, partition: last.partition } });
        yield last.payload;
        last.receipt = last.target;
      }
    }
    this.streams.add(stop);
    world.broker.publishAll(topic, payloads(), {
      key: keys && ((payload) => publishes[payload].key),
      signal: stop.signal,
      ...once && { idempotencyKey: (payload) => publishes[payload].idempotencyKey },
    }).then((published) => {
      world.check(() => assertEquals(published, count, "The count of a publishAll"));
    }, (error) => {
      const waiting = last?.receipt ? undefined : last;
      this.#checkRefusal(error, stop, waiting);
      if (!waiting) return;
      if (world.closed && error instanceof BrokerClosedError) last.interrupted = true;
      else last.refused = true;
    }).finally(() => this.streams.delete(stop));
  }

  #checkRefusal(error, stop, publish = {}) {
    if (error instanceof TopicFullError || error instanceof BrokerClosedError) return;
    if (error === stop.signal.reason) publish.withdrawn = stop.aborted;
    else this.world.fail(error);
  }

  /** A `publishAll` is aborted only at rest, when its last item is sure to be waiting. */
  async withdraw(stop) {
    if (stop === undefined) return;
    if (this.streams.has(stop)) await this.world.settle();
    stop.aborted ??= this.world.moment();
    stop.abort();
  }
}
