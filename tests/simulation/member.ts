// A simulated subscriber. It takes messages in one of the ways a user can, and holds each
// until the scenario tells it what to do.

import { select } from "@sluice/broker";
import { assert, assertEquals } from "@std/assert";

export const STYLES = ["handler", "loop", "batches", "receive", "select"];

export class Member {
  active = true;
  #running = 0;

  constructor(world, consumer, style, options) {
    Object.assign(this, { world, consumer, style, options });
    const { broker } = world;
    const topics = consumer.match ? { match: "t.*" } : consumer.topics;
    this.subscription = style === "handler"
      ? broker.subscribe(topics, (message) => this.#handle(message), options)
      : broker.subscribe(topics, options);
    consumer.members.add(this);
    if (style !== "handler") world.expect(this.#read().finally(() => this.#left()));
    this.finished = world.expect(this.subscription.finished);
  }

  leave() {
    this.#left();
    this.subscription.unsubscribe();
  }

  #left() {
    this.active = false;
    this.consumer.members.delete(this);
  }

  async #handle(message) {
    let running = true;
    const stopped = () => running && (running = false, this.#running--);
    message.signal.addEventListener("abort", stopped);
    const limit = this.options.concurrency ?? Infinity;
    this.world.check(() => assert(++this.#running <= limit, "Too many handlers"));
    const step = await this.#hold(message, [message]).finally(stopped);
    if (step === "throw") throw new Error("simulated");
  }

  async #read() {
    const { subscription, style, world: { random } } = this;
    if (style === "loop" || style === "batches") {
      const batching = { size: 1 + random.below(4), linger: random.pick([0, 20]) };
      for await (const item of style === "loop" ? subscription : subscription.batches(batching)) {
        if (await this.#hold(item, style === "loop" ? [item] : [...item]) === "break") break;
      }
      return;
    }
    while (true) {
      const message = style === "receive"
        ? await subscription.receive()
        : (await select({ subscription, stop: this.world.signal })).value;
      if (message === undefined) return;
      await this.#hold(message, [message]);
    }
  }

  /** Resolves with how the code that holds `item` carries on. */
  #hold(item, messages) {
    const { world, consumer, style, options } = this;
    const { signal } = messages[0];
    const { promise, resolve } = Promise.withResolvers();
    let [open, implied] = [true, false];
    const conclude = (how, delay?) => {
      if (open) messages.forEach((message) => consumer.concluded(message, how, delay));
      open = false;
    };
    world.check(() => consumer.delivered(messages, world.closed));
    // Returning takes a few microtasks to reach the broker, and a close can come between.
    const imply = (how) => (implied = open, conclude(how));
    const aborted = () => {
      const closed = signal.reason.name === "BrokerClosedError";
      open ||= closed && implied;
      conclude(closed ? "withdrawn" : "fail");
    };
    if (signal.aborted) aborted();
    else signal.addEventListener("abort", aborted);

    const act = (move) => {
      world.hands.delete(act);
      const verdict = (how, give, delay?) => {
        const expected = open;
        conclude(how, delay);
        assertEquals(give(), expected, `The answer to ${how} of ${messages[0]?.payload}`);
      };
      if (move === "pluck" && style === "batches" && open && messages.length > 1) {
        const [message] = messages.splice(world.random.below(messages.length), 1);
        consumer.concluded(message, "dead");
        consumer.messages.get(message.payload).plucked = true;
        assert(message.deadLetter());
      }
      if (move === "nack") verdict("fail", () => item.nack("why", { delay: 30 }), 30);
      else if (move === "dead") verdict("dead", () => item.deadLetter("why"));
      else if (move === "throw" && style === "handler" && open) {
        return imply("fail"), resolve("throw");
      } else if (
        move === "throw" && options.ack === "auto" && ["loop", "batches"].includes(style)
      ) {
        return resolve("break");
      } else if (
        move === "ack" || options.ack === "manual" || style !== "handler" && !this.active
      ) {
        verdict("ack", () => item.ack());
      } else imply("ack");
      resolve("next");
    };
    world.hands.add(Object.assign(act, { orphans: () => this.active ? 0 : messages.length }));
    // A manual reader goes on to its next message while it still holds this one.
    if (options.ack === "manual" && style !== "handler") resolve("next");
    if (world.random.chance(world.haste)) world.check(() => act(world.move()));
    return promise;
  }
}
