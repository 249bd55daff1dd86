// A simulated subscriber. It takes messages in one of the ways a user can, and holds each
// until the scenario tells it what to do, or deals with it on the spot.
//
// Most users never read `message.signal`, and the broker makes one only when it is read. So a
// member that is not `watchful` reads it only late, once a timeout, a departure or a close may
// have ended the attempt.

import { select } from "@sluice/broker";
import { assert, assertEquals } from "@std/assert";

/** Longer than a run's faults go on for, unless it jumps ahead. */
export const LONG_BACKOFF = 3_600_000;
export const STYLES = ["handler", "loop", "batches", "receive", "select"];

export class Member {
  active = true;
  /** Whether it was told to stop, so that what it gives back keeps its attempt. */
  stopped = false;
  #stop = new AbortController();
  #running = 0;

  constructor(world, consumer, style, options) {
    Object.assign(this, { world, consumer, style, options });
    const { broker, random } = world;
    this.topics = consumer.topics;
    this.hasOwnSignal = random.chance(0.4);
    if (this.hasOwnSignal) options.signal = this.#stop.signal;
    this.watchful = random.chance(0.4);
    /** How often it deals with a message on the spot. */
    this.haste = random.pick([world.haste, world.haste, 1]);
    /** Whether it then goes on with no promise in between. */
    this.synchronous = random.chance(0.6);
    /** How often it just returns, whatever faults the scenario would pick. */
    this.steadiness = world.roomy ? 0.95 : random.pick([0, 0, 0.8]);
    const topics = consumer.match ? { match: "t.*" } : consumer.topics;
    this.subscription = style === "handler"
      ? broker.subscribe(topics, (message) => this.#handle(message), options)
      : broker.subscribe(topics, options);
    consumer.members.add(this);
    if (style !== "handler") world.expect(this.#read().finally(() => this.#left()));
    this.finished = world.expect(this.subscription.finished);
  }

  leave() {
    this.expectEnd(this.hasOwnSignal);
    if (this.hasOwnSignal) this.#stop.abort(new Error("stopping"));
    else this.subscription.unsubscribe();
  }

  /** It is about to be ended from outside. */
  expectEnd(bySignal = false) {
    this.stopped = bySignal || !["receive", "select"].includes(this.style);
    this.#left();
  }

  #left() {
    this.active = false;
    this.consumer.members.delete(this);
  }

  #handle(message) {
    let running = true;
    const stopped = () => {
      if (running) this.#running--;
      running = false;
    };
    const finish = (step) => {
      stopped();
      if (step === "throw") throw new Error("simulated");
      if (step === "abort") throw this.#stop.signal.reason ?? new DOMException("", "AbortError");
    };
    this.world.catchUp();
    const limit = this.options.concurrency ?? Infinity;
    this.world.check(() => assert(++this.#running <= limit, "Too many handlers"));
    const step = this.#hold(message, [message], stopped);
    return step instanceof Promise ? step.then(finish) : finish(step);
  }

  async #read() {
    const { subscription, style, world: { random } } = this;
    if (style === "loop" || style === "batches") {
      const batching = { size: 1 + random.below(4), linger: random.pick([0, 20]) };
      for await (const item of style === "loop" ? subscription : subscription.batches(batching)) {
        const step = this.#hold(item, style === "loop" ? [item] : [...item]);
        if ((step instanceof Promise ? await step : step) === "break") break;
      }
      return;
    }
    while (true) {
      const message = style === "receive"
        ? await subscription.receive()
        : (await select({ subscription, stop: this.world.signal })).value;
      if (message === undefined) return;
      const step = this.#hold(message, [message]);
      if (step instanceof Promise) await step;
    }
  }

  /** Returns how the code that holds `item` carries on, or a promise of that. */
  #hold(item, messages, onAbort = () => {}) {
    const { world, consumer, style, options } = this;
    const [first] = messages;
    let breaks = false;
    const later = Promise.withResolvers();
    let step;
    const resolve = (how) => later.resolve(step ??= how);
    let [open, implied, revoked] = [true, false, false];
    const conclude = (how, delay?, error?) => {
      if (open) messages.forEach((message) => consumer.concluded(message, how, delay, error));
      open = false;
    };
    world.catchUp();
    world.check(() => assert(this.topics.includes(first.topic), `Another's topic: ${first.id}`));
    const inTransit = style !== "handler" && world.rests < consumer.pause?.inTransitUntil;
    world.check(() => assert(!consumer.pause || inTransit, `${first.payload} came while paused`));
    world.check(() => consumer.delivered(messages, world.closed));
    // Returning takes a few microtasks to reach the broker, and a close can come between.
    const imply = (how) => (implied = open, conclude(how));
    const aborted = () => {
      onAbort();
      const { name } = first.signal.reason;
      const closed = name === "BrokerClosedError";
      const stopped = name === "AbortError" && (this.stopped || world.halted && breaks);
      open ||= closed && implied;
      conclude(closed || stopped ? "withdrawn" : "fail");
    };
    const watch = () => {
      world.unwatched.delete(watch);
      if (first.signal.aborted) aborted();
      else first.signal.addEventListener("abort", () => world.check(aborted));
    };
    // It was handed over no earlier than when the world was last at rest.
    const timeout = world.restedAt + (options.ackTimeout ?? Infinity);
    const inDoubt = () => !this.active || world.closed || world.reopening || Date.now() >= timeout;
    if (this.watchful || inDoubt()) watch();
    else world.unwatched.set(watch, inDoubt);

    const act = (move) => {
      world.catchUp();
      world.hands.delete(act);
      const unwatched = world.unwatched.delete(watch);
      if (revoked) assertEquals(first.signal.reason?.name, "AbortError", "The signal after a seek");
      const verdict = (how, give, delay?) => {
        const expected = open;
        conclude(how, delay, "why");
        assertEquals(give(), expected, `The answer to ${how} of ${messages[0]?.payload}`);
      };
      if (move === "pluck" && style === "batches" && open && messages.length > 1) {
        const [message] = messages.splice(world.random.below(messages.length), 1);
        consumer.concluded(message, "dead");
        assert(message.deadLetter());
      }
      const delay = world.random.chance(0.25) ? LONG_BACKOFF : 30;
      if (move === "nack") verdict("fail", () => item.nack("why", { delay }), delay);
      else if (move === "put off") {
        verdict("put off", () => item.nack("why", { delay, countAttempt: false }), delay);
      } else if (move === "dead") verdict("dead", () => item.deadLetter("why"));
      else if (move === "throw" && style === "handler" && open && world.random.chance(0.5)) {
        return imply(this.stopped ? "withdrawn" : "fail"), resolve("abort");
      } else if (move === "throw" && style === "handler" && open) {
        return imply("fail"), resolve("throw");
      } else if (
        move === "throw" && options.ack === "auto" && ["loop", "batches"].includes(style)
      ) {
        // Leaving the loop gives the message back, before the member counts as gone.
        if (unwatched) world.unwatched.set(watch, () => true);
        breaks = this.active;
        return resolve("break");
      } else if (
        move === "ack" || options.ack === "manual" || style !== "handler" && !this.active
      ) {
        verdict("ack", () => item.ack());
      } else imply("ack");
      resolve("next");
    };
    world.hands.add(Object.assign(act, {
      consumer,
      topic: first.topic,
      orphans: () => this.active ? 0 : messages.length,
      /** A seek is about to end the attempt, and to free a handler's place. */
      revoke() {
        if (open) onAbort();
        revoked ||= open;
        open = false;
      },
    }));
    // A manual reader goes on to its next message while it still holds this one.
    if (options.ack === "manual" && style !== "handler") resolve("next");
    if (world.random.chance(this.haste)) {
      world.check(() => act(world.random.chance(this.steadiness) ? "return" : world.move()));
    }
    return this.synchronous && step ? step : later.promise;
  }
}
