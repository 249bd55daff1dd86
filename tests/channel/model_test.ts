// Random operations on real channels, checked step by step against plain arrays.

import { Channel, select } from "@sluice/broker/channel";
import { assert, assertEquals } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { range, seeded } from "../support/data.ts";
import { track, turn } from "../support/waiting.ts";

/** An operation is a list of cases, each `{ channel, value? }`. It sends if it has a value. */
class Model {
  /** Oldest first. */
  waiting = [];

  constructor(capacities) {
    this.channels = capacities.map((capacity) => ({ capacity, buffer: [], closed: false }));
  }

  #partner({ channel, value }) {
    for (const op of this.waiting) {
      const at = op.cases.findIndex((c) => c.channel === channel && !c.value !== !value);
      if (at >= 0) return { op, at, value: op.cases[at].value };
    }
  }

  #ready(c) {
    const { buffer, capacity, closed } = this.channels[c.channel];
    return closed || this.#partner(c) || (c.value ? buffer.length < capacity : buffer.length > 0);
  }

  finish(op, outcome) {
    op.expected = outcome;
    this.waiting = this.waiting.filter((other) => other !== op);
  }

  start(op) {
    const at = op.cases.findIndex((c) => this.#ready(c));
    if (at < 0) return this.waiting.push(op);
    const c = op.cases[at];
    const { buffer, closed } = this.channels[c.channel];
    const partner = this.#partner(c);
    if (c.value) {
      if (closed) return this.finish(op, "refused");
      if (partner) this.finish(partner.op, `${partner.at}:${c.value}`);
      else buffer.push(c.value);
      return this.finish(op, `${at}:undefined`);
    }
    if (partner) buffer.push(partner.value), this.finish(partner.op, `${partner.at}:undefined`);
    this.finish(op, buffer.length > 0 ? `${at}:${buffer.shift()}` : "done");
  }

  close(channel) {
    this.channels[channel].closed = true;
    for (const op of this.waiting) {
      const cases = op.cases.filter((c) => c.channel === channel);
      if (cases.length > 0) this.finish(op, cases.some((c) => !c.value) ? "done" : "refused");
    }
  }
}

function perform(channels, { cases, plain, stop: { signal } }) {
  const [{ channel, value }] = cases;
  const failed = (otherwise) => (error) => error === "aborted" ? error : otherwise;
  if (plain) {
    const call = value
      ? channels[channel].send(value, { signal })
      : channels[channel].receive({ signal });
    return call.then((got) => `0:${got}`, failed(value ? "refused" : "done"));
  }
  const sources = cases.map((c) =>
    c.value ? channels[c.channel].sendCase(c.value) : channels[c.channel]
  );
  return select({ ...sources }, { priority: true, signal })
    .then(({ key, value, done }) => done ? "done" : `${key}:${value}`, failed("refused"));
}

Deno.test("channels and select agree with a simple model", async () => {
  using _ = new FakeTime();
  const kinds = new Set();
  for (const seed of range(200)) {
    const random = seeded(seed);
    const capacities = range(3).map(() => random.below(3));
    const channels = capacities.map((capacity) => new Channel({ capacity }));
    const model = new Model(capacities);
    const ops = [];
    let values = 0;
    for (const step of range(60)) {
      if (random.chance(0.02)) {
        const channel = random.below(3);
        channels[channel].close();
        model.close(channel);
      } else if (model.waiting.length > 0 && random.chance(0.1)) {
        const op = random.pick(model.waiting);
        op.stop.abort("aborted");
        model.finish(op, "aborted");
      } else {
        const plain = random.chance(0.5);
        const cases = range(plain ? 1 : 1 + random.below(4))
          .map(() => ({ channel: random.below(3), value: random.chance(0.5) ? ++values : 0 }));
        const op = { cases, plain, stop: new AbortController() };
        op.actual = track(perform(channels, op));
        model.start(op);
        ops.push(op);
      }
      if (random.chance(0.5)) continue;
      await turn();
      assertEquals(
        [ops.map((op) => op.actual.value), channels.map(({ size }) => size)],
        [ops.map((op) => op.expected), model.channels.map(({ buffer }) => buffer.length)],
        `seed ${seed}, step ${step}`,
      );
    }
    for (const op of ops) kinds.add(op.expected);
  }
  assert(["done", "refused", "aborted", "1:undefined"].every((kind) => kinds.has(kind)));
});
