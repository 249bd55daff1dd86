// One run: a seed picks the options and the faults, the real broker runs under fake time,
// and once the faults stop everything has to drain.
//
// Odd seeds also schedule, repeat keys, pause and seek. That takes a witness, which reads every
// topic. Even seeds go without, so that topics with one reader or none are covered too.

import { Broker, BrokerClosedError } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { assert, assertEquals } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { range, seeded, seedMathRandom, watchedSignal } from "../support/data.ts";
import { tempDir } from "../support/process.ts";
import { track, turns } from "../support/waiting.ts";
import { pause, resume, seek } from "./commands.ts";
import { Keys } from "./keys.ts";
import { LONG_BACKOFF, Member, STYLES } from "./member.ts";
import { checkBounds, checkPublishes, Consumer, inferReceipts } from "./model.ts";
import { Publisher, TOPICS } from "./publisher.ts";
import { checkPending, checkSubscriptions } from "./reports.ts";
import { Schedule } from "./schedule.ts";
import { Witness } from "./witness.ts";

const STEPS = 120;
const ORDERS = ["partition", "key", "none"];
const MOVES = ["return", "return", "ack", "ack", "nack", "put off", "throw", "dead", "pluck"];
const IDEMPOTENCY = [{}, { age: 30 }, { age: 120 }, { keys: 1 }, { keys: 3 }, { age: 60, keys: 2 }];

/** `engine` makes the engine of each broker, if it is a durable one. Gives the deliveries seen. */
export async function simulate(seed, engine?) {
  using time = new FakeTime();
  using _ = seedMathRandom(seed);
  const world = new World(seeded(seed), time, engine, seed % 2 === 1);
  try {
    return await world.run();
  } catch (cause) {
    throw new Error(`Seed ${seed} failed: ${cause.message}`, { cause });
  } finally {
    await world.broker.close({ timeout: 0 });
  }
}

export async function simulateOnFile(seed, shared = false) {
  using dir = tempDir();
  return await simulate(seed, () => sqlite(`${dir.path}/store.db`, { sync: "normal", shared }));
}

export const simulateShared = (seed) => simulateOnFile(seed, true);

/** By topic and partition, the first offset that a consumer that starts now is owed. */
function originsOf(stats, topics, from) {
  const edge = from === "latest" ? "end" : "start";
  return Object.fromEntries(topics.map((topic) => {
    const { partitions = [] } = stats.topics.find(({ name }) => name === topic) ?? {};
    return [topic, range(3).map((n) => partitions[n]?.[edge] ?? 0)];
  }));
}

class World {
  publishes = [];
  consumers = [];
  /** How to go on with each message that a member holds. */
  hands = new Set();
  /** From how to read each signal that is still unread, to whether it may have been aborted. */
  unwatched = new Map();
  restedAt = Date.now();
  calm = false;
  closed = false;
  /** Whether it is closing without a drain. */
  halted = false;
  reopening = false;
  /** How often it has come to rest. */
  rests = 0;
  #moments = 0;
  #moves = 0;
  #pending = [];
  #failures = [];
  #watched = watchedSignal();
  signal = this.#watched.signal;

  constructor(random, time, engine, witnessed) {
    Object.assign(this, { random, time, engine, haste: random.pick([0, 0.5, 0.9]) });
    // A log may free its memory in steps, which only long partitions and bursts get to.
    this.roomy = random.chance(0.15);
    if (this.roomy) this.haste = random.pick([0.8, 0.95]);
    const topic = () => ({
      capacity: this.roomy ? 30 + random.below(70) : 1 + random.below(6),
      partitions: 1 + random.below(3),
      maxWaiting: random.pick([0, 3, 1000]),
      retention: random.pick([undefined, { messages: 1 + random.below(this.roomy ? 50 : 4) }]),
      ...witnessed && { idempotency: random.pick(IDEMPOTENCY) },
    });
    this.options = {
      topics: Object.fromEntries(TOPICS.map((name) => [name, topic()])),
      deadLetters: {
        capacity: random.pick([1, 3, 1000]),
        overflow: random.pick(["wait", "drop-oldest"]),
      },
      stallTimeout: Infinity,
      onEvent: (event) => this.check(() => this.#hear(event)),
    };
    this.broker = new Broker({ ...this.options, engine: engine?.() });
    this.publisher = new Publisher(this);
    this.schedule = new Schedule(this);
    this.keys = new Keys(this.publishes, this.options.topics);
    this.witness = witnessed ? new Witness(this) : undefined;
    this.witness?.join();
  }

  /** Now, in the three ways in which the model tells what came first. */
  moment() {
    return { order: this.#moments++, rests: this.rests, time: Date.now() };
  }

  fail(error) {
    this.#failures.push(error);
  }

  /** The broker swallows what handlers and listeners throw, so failures are kept for later. */
  check(run) {
    try {
      run();
    } catch (error) {
      this.fail(error);
    }
  }

  /** `promise` has to settle before the run ends. */
  expect(promise) {
    const excused = (error) => error instanceof BrokerClosedError || this.fail(error);
    this.#pending.push(track(promise.catch(excused)));
  }

  /** Tells the model of the attempts that have ended unwatched, before it is consulted. */
  catchUp() {
    this.#moves++;
    for (const [watch, inDoubt] of this.unwatched) if (inDoubt()) watch();
  }

  move() {
    if (this.calm) return "return";
    return this.random.pick(MOVES);
  }

  #hear(event) {
    if (event.type === "error") throw event.error;
    this.catchUp();
    const name = event.subscription ?? event.letter?.subscription;
    const consumer = this.consumers.find((consumer) => consumer.name === name);
    if (event.type === "skip") consumer.skipped += event.count;
    if (event.type === "dead-letter") consumer.filed(event.letter);
  }

  /** How many publishes have not ended. */
  #open() {
    return this.publishes.filter(({ receipt, refused }) => !receipt && !refused).length;
  }

  async settle() {
    // On a file each commit can let the next publish in, so it goes on while any gets through.
    // So it does for a `publishAll`, which may also pause for a turn after each wait, and for
    // due messages, which follow each other a turn apart.
    for (let moving = true; moving;) {
      const streaming = this.publisher.streams.size > 0;
      const due = this.schedule.due().length > 0;
      const progress = () => `${this.#open()} ${this.publishes.length} ${streaming && this.#moves}`;
      const before = progress();
      await turns((this.engine ? 3 : 2) + (streaming ? 1 : 0) + (due ? 3 : 0));
      moving = (this.engine || streaming || due) && progress() !== before;
    }
    this.restedAt = Date.now();
    this.rests++;
    if (this.#failures.length > 0) throw this.#failures[0];
  }

  /** Settles, compares all that the broker reports with the model, and returns the stats. */
  async rest() {
    const { broker, consumers, schedule, witness } = this;
    await this.settle();
    this.catchUp();
    const open = this.#open();
    const stats = await broker.stats();
    assertEquals(this.#open(), open, "A publish had room, and waited until stats were read");
    for (const { lateLetters } of consumers) lateLetters.clear();
    schedule.check(stats);
    const readers = witness ? [...consumers, witness] : consumers;
    checkBounds(stats, this.options, readers, (topic) => schedule.due(topic).length > 0);
    if (witness) {
      checkPending(await broker.pending(), consumers, this.#live());
      checkSubscriptions(stats, this.#live(), witness.log);
    }
    return stats;
  }

  /**
   * In steps shorter than the ack timeout. One jump could hand a message to a `select` and time it
   * out before the caller had resumed, which real timers never do, as promises run between them.
   */
  async #passTime(ms) {
    for (let left = ms; left > 0; left -= 30) {
      await this.settle();
      this.time.tick(Math.min(left, 30));
    }
  }

  #live() {
    return this.consumers.filter((c) => !c.deleted && (c.options.group || c.members.size > 0));
  }

  async #found() {
    const { random } = this;
    if (this.engine) await this.settle(); // Stats leave out what is still being stored.
    const name = `c${this.consumers.length}`;
    const topics = random.pick([[TOPICS[0]], [TOPICS[1]], TOPICS]);
    const grouped = random.chance(0.5);
    const replays = topics.every((topic) => this.options.topics[topic].retention);
    const consumer = new Consumer(name, topics, {
      ...grouped ? { group: name } : { name, slow: random.pick(["wait", "wait", "skip"]) },
      order: random.pick(ORDERS),
      from: replays ? random.pick(["earliest", "latest"]) : "latest",
      retry: { maxAttempts: 1 + random.below(3), minTimeout: random.pick([0, 10]) },
    });
    consumer.match = topics === TOPICS && random.chance(0.5);
    this.consumers.push(consumer);
    const stats = this.broker.stats();
    if (grouped && random.chance(0.3)) this.expect(this.#define(consumer));
    else this.#join(consumer);
    consumer.origins = originsOf(await stats, topics, consumer.options.from);
  }

  #define({ name, match, topics, options: { order, from } }) {
    return this.broker.createGroup(name, match ? { match: "t.*" } : topics, { order, from });
  }

  /** Gives a group other topics, another order, or the same again. */
  async #change(group) {
    const { random } = this;
    await this.settle();
    this.catchUp();
    const stats = await this.broker.stats();
    const topics = random.pick([[TOPICS[0]], [TOPICS[1]], TOPICS, group.topics]);
    const order = random.pick([...ORDERS, group.options.order, group.options.order]);
    const match = topics === TOPICS && random.chance(0.5);
    const mine = stats.topics.flatMap(({ name, subscriptions, waitingPublishers }) =>
      subscriptions.filter((s) => s.name === group.name).map((s) => ({
        ...s,
        name,
        waitingPublishers,
      }))
    );
    const discards = mine.some((s) => !topics.includes(s.name) && s.lag + s.waitingPublishers > 0);
    const reorders = order !== group.options.order;
    const inUse = group.members.size > 0 || mine.some(({ inFlight }) => inFlight > 0);
    const mayBeFiling = [...group.messages.values()].some(({ fate }) => fate === "dead");
    try {
      await this.#define({ ...group, match, topics, options: { order, from: "latest" } });
    } catch (error) {
      assert(discards || reorders && (inUse || mayBeFiling), error);
      return;
    }
    assert(!discards && !(reorders && inUse), `The change of ${group.name} was not refused`);
    const added = topics.filter((topic) => !group.topics.includes(topic));
    Object.assign(group.origins, originsOf(stats, added, "latest"));
    Object.assign(group, { topics, match });
    if (reorders) group.reorder(order);
    for (const member of group.members) {
      if (!member.topics.some((topic) => topics.includes(topic))) member.expectEnd();
    }
  }

  /** Jumps to the end of the long backoffs. Each step has to rest, as in `#passTime`. */
  async #waitLong() {
    const end = Date.now() + LONG_BACKOFF;
    for (let steps = 0; steps < 12 && Date.now() < end; steps++) {
      await this.settle();
      if (!this.time.next()) this.time.tick(LONG_BACKOFF / 4);
    }
  }

  #join(consumer) {
    const { random } = this;
    const concurrent = consumer.options.order !== "partition";
    const style = random.pick(STYLES.filter((style) => !concurrent || style !== "batches"));
    new Member(this, consumer, style, {
      ...consumer.options,
      ack: random.pick(["auto", "auto", "manual"]),
      ackTimeout: random.pick([undefined, 50]),
      concurrency: style === "handler"
        ? random.pick([undefined, 1, concurrent ? 3 : 1])
        : undefined,
      signal: this.signal,
    });
  }

  /** Closes at once, with whatever is in hand, and opens the same store again. */
  async #reopen() {
    const { random, schedule, witness } = this;
    await this.settle();
    // The close has to store these.
    if (witness && random.chance(0.3)) schedule.add(random.pick(TOPICS), 60);
    this.reopening = true;
    await this.broker.close({ timeout: 0 });
    this.reopening = false;
    for (const watch of this.unwatched.keys()) watch();
    for (const act of [...this.hands]) act("return");
    await this.settle();
    for (const consumer of this.consumers) consumer.members.clear(), consumer.reopened();
    if (witness) this.time.tick(random.pick([0, 0, 60]));
    this.broker = new Broker({ ...this.options, engine: this.engine() });
    witness?.join();
  }

  async #step() {
    const { random, broker, publisher } = this;
    const consumer = random.pick(this.#live());
    const roll = random.below(106);
    if (roll < 25) range(1 + random.below(3)).forEach(() => publisher.publish());
    else if (roll < 30) publisher.burst(this.#live().length > 0);
    else if (roll < 65) random.pick([...this.hands])?.(this.move());
    else if (roll < 69) await publisher.withdraw(random.pick(this.publishes.slice(-5))?.stop);
    else if (roll < 78) await this.#passTime(random.pick([5, 30, 60]));
    else if (roll < 84 || !consumer) this.#live().length < 4 && await this.#found();
    else if (roll < 89) consumer.options.group && this.#join(consumer);
    else if (roll < 93) await this.settle(), random.pick([...consumer.members])?.leave();
    else if (roll < 96) {
      // A user could not tell such a letter from the same message coming out of the log.
      if (consumer.hasOldLetters) await broker.deadLetters.remove({ subscription: consumer.name });
      Object.assign(consumer, { mayBeRedriven: true, hasOldLetters: false });
      await broker.deadLetters.redrive({ subscription: consumer.name });
    } else if (roll < 97) await broker.deadLetters.remove();
    else if (roll < 98) this.expect(broker.drain({ signal: this.signal }));
    else if (roll < 99) {
      this.expect(random.pick([...consumer.members])?.subscription.drain() ?? turns(0));
    } else if (roll < 100) await this.#waitLong();
    else if (roll < 104) consumer.options.group && await this.#change(consumer);
    else if (this.engine) await this.#reopen();
  }

  async #witnessedStep() {
    const { random, publisher, schedule } = this;
    const groups = this.#live().filter(({ options }) => options.group);
    const group = random.pick(groups);
    const topic = random.pick(TOPICS);
    const some = range(1 + random.below(3));
    const roll = random.below(40);
    if (roll < 10) some.forEach(() => schedule.add(topic));
    else if (roll < 13) schedule.cancelAny(false);
    else if (roll < 15) await this.rest(), schedule.cancelAny(true);
    else if (roll < 24) some.forEach(() => publisher.publish(topic, undefined, true));
    else if (roll < 28) await publisher.withdraw(random.pick(publisher.underWay())?.stop);
    else if (!group) this.#live().length < 4 && await this.#found();
    else if (roll < 30) await pause(this, group);
    else if (roll < 34) await resume(this, groups.find(({ pause }) => pause) ?? group);
    else await seek(this, group);
  }

  /** Lets members finish and timers fire until nothing is left to happen. */
  async #runOut() {
    for (let idle = 0, rounds = 0; idle < 2; rounds++) {
      assert(rounds < 2000, "It never came to rest");
      await this.settle();
      const held = [...this.hands];
      for (const act of held) act(this.move());
      const removed = await this.broker.deadLetters.remove().catch((error) => {
        assert(this.engine && error instanceof BrokerClosedError, error);
      });
      idle = held.length > 0 || removed > 0 || this.time.next() ? 0 : idle + 1;
    }
  }

  async #inferReceipts() {
    const stats = this.engine && this.closed ? undefined : await this.broker.stats();
    const ends = stats?.topics.flatMap(({ name, partitions }) =>
      partitions.map(({ end }, partition) => [`${name}/${partition}`, end])
    );
    if (!this.witness) return inferReceipts(this.publishes, new Map(ends));
    if (stats) this.schedule.check(stats, this.closedAt);
    this.schedule.finish();
    this.witness.fillReceipts(ends);
  }

  #checkPublishes() {
    checkPublishes(this.publishes, this.consumers, (publish) => this.keys.placeOf(publish));
    this.keys.check();
  }

  async #finishCalmly() {
    for (const consumer of this.#live()) {
      if (consumer.pause) await resume(this, consumer);
      const covers = ({ topics }) => consumer.topics.every((topic) => topics.includes(topic));
      if (![...consumer.members].some(covers)) this.#join(consumer);
    }
    await this.#runOut();
    await this.#inferReceipts();
    assertEquals(this.schedule.waiting.length, 0, "What was never published");
    this.#checkPublishes();
    for (const consumer of this.#live()) {
      assertEquals(consumer.unsettled(this.publishes), 0, `What ${consumer.name} never settled`);
    }
    const { topics } = await this.broker.stats();
    assert(topics.every(({ subscriptions }) => subscriptions.every(({ lag }) => lag === 0)));
    this.closed = true;
    assertEquals((await this.broker.close()).abandoned, 0);
  }

  async #finishAbruptly() {
    const { random, publisher, schedule } = this;
    const owed = this.#live().filter(({ options }) => !this.engine || !options.group);
    await this.rest();
    // A closed file has no stats to tell how far a `publishAll` got, or the due messages.
    while (this.engine && publisher.streams.size + schedule.due().length > 0) {
      const [[stop], [due]] = [publisher.streams, schedule.due()];
      if (due) schedule.cancel(due.topic, due.id, true);
      else await publisher.withdraw(stop);
      await this.rest();
    }
    // Members that have left may still hold messages, which the model no longer counts.
    const orphans = [...this.hands].reduce((sum, act) => sum + act.orphans(), 0);
    Object.assign(this, { closed: true, closedAt: Date.now() });
    const options = { timeout: random.pick([0, 40, Infinity]), drain: random.chance(0.5) };
    this.halted = !options.drain;
    const closing = track(this.broker.close(options));
    await this.settle();
    this.time.tick(random.pick([0, 40]));
    await this.#runOut();
    assertEquals(closing.state, "resolved");
    await this.#inferReceipts();
    const unsettled = owed.reduce((sum, consumer) => sum + consumer.unsettled(this.publishes), 0);
    const lost = unsettled + (this.engine ? 0 : schedule.waiting.length);
    const { abandoned } = closing.value;
    assert(abandoned >= lost, `${lost} were lost, and ${abandoned} reported`);
    assert(abandoned <= lost + orphans, `${lost} were lost, and ${abandoned} reported`);
  }

  async run() {
    const { random, witness } = this;
    for (const _ of range(STEPS)) {
      if (witness && random.chance(0.4)) {
        await this.#witnessedStep();
        if (random.chance(0.4)) await this.rest();
      }
      await this.#step();
      if (!random.chance(0.4)) await this.rest();
    }
    await this.settle();
    this.calm = true;
    await (random.chance(0.3) ? this.#finishAbruptly() : this.#finishCalmly());
    await this.settle();
    this.#checkPublishes();
    assert(this.#pending.every(({ state }) => state === "resolved"), "Something still waits");
    assertEquals([this.time.next(), this.#watched.listeners.size], [false, 0], "Left behind");
    return this.consumers.reduce((sum, { places }) => sum + places.size, 0);
  }
}
