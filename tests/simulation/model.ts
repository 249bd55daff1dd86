// What the promises say must happen, in plain maps. It sees only what a user can.

import { assert, assertEquals } from "@std/assert";

/** The model of one group, or of a subscription outside any. */
export class Consumer {
  /** By payload: `{ message, attempts, inHand, notBefore, failure, fate, filed }`. */
  messages = new Map();
  /** By payload, where each message that ever came said it was. A seek does not clear it. */
  places = new Map();
  /** By partition or key: the newest offset seen, and those that are unsettled. */
  lanes = new Map();
  members = new Set();
  /** By topic and partition, the first offset that it is owed. */
  origins;
  skipped = 0;
  mayBeRedriven = false;
  /** Set while it is paused. */
  pause;
  /** Whether it may have letters from before a seek, whose messages are in its backlog again. */
  hasOldLetters = false;
  /** The payloads whose letters waited for room at a seek. Each may be stored before the next rest. */
  lateLetters = new Set();

  constructor(name, topics, options) {
    Object.assign(this, { name, topics, options });
  }

  #lane({ topic, partition, key, payload }) {
    const within = { partition: "", key: key ?? payload, none: payload }[this.options.order];
    const name = `${topic}/${partition}/${within}`;
    if (!this.lanes.has(name)) this.lanes.set(name, { last: -1, open: new Set() });
    return this.lanes.get(name);
  }

  /** Messages are handed over together: one, or a batch. */
  delivered(messages, closed) {
    const lane = this.#lane(messages[0]);
    const inBatch = new Set(messages.map(({ offset }) => offset));
    for (const { topic, partition, offset, payload, attempt, key } of messages) {
      const about = `${this.name} got ${payload}, attempt ${attempt}`;
      const first = !this.messages.has(payload);
      if (first) {
        this.#checkFirst(about, { topic, partition, offset });
        const message = { topic, partition, offset, key, payload };
        this.messages.set(payload, { attempts: 0, notBefore: 0, message });
      }
      const state = this.messages.get(payload);
      assert(!state.inHand, `${about} while it was in hand`);
      assert(state.fate !== "acknowledged", `${about} after its ack`);
      assert(attempt <= this.options.retry.maxAttempts, `${about} past the limit`);
      if (state.filed) {
        assert(this.mayBeRedriven, `${about} after it was dead-lettered`);
        assert(attempt === 1 || attempt === state.attempts + 1, about);
      } else {
        assert(state.fate === undefined, `${about} when it should be a dead letter`);
        if (state.unfiled) assert(attempt <= state.attempts + 1, about);
        else assertEquals(attempt, state.attempts + 1, about);
        assert(closed || Date.now() >= state.notBefore, `${about} before its delay was over`);
        assert(lane.open.has(offset) || offset > lane.last, `${about} out of order`);
        for (const other of lane.open) {
          assert(other > offset || inBatch.has(other), `${about} while offset ${other} was open`);
        }
        lane.open.add(offset);
        if (first) lane.last = offset;
      }
      state.earlierFailure = state.failure;
      Object.assign(state, { attempts: attempt, inHand: true, fate: undefined, unfiled: false });
      this.places.set(payload, `${topic}/${partition}/${offset}`);
    }
  }

  /** A message comes for the first time. */
  #checkFirst(about, { topic, partition, offset }) {
    assert(this.topics.includes(topic), `${about} of another topic`);
    assert(offset >= (this.origins?.[topic]?.[partition] ?? 0), `${about} from before its start`);
  }

  /** `how` is "ack", "fail", "put off", "dead" or "withdrawn". `error` is given with a verdict. */
  concluded(message, how, delay = 0, error?) {
    const state = this.messages.get(message.payload);
    state.inHand = false;
    state.notBefore = Date.now() + delay;
    if (how !== "ack" && how !== "withdrawn") state.failure = { error };
    if (how === "withdrawn" || how === "put off") {
      Object.assign(state, { attempts: state.attempts - 1, fate: undefined });
      if (!state.filed) this.#lane(message).open.add(message.offset);
    }
    if (how === "ack") state.fate = "acknowledged";
    const spent = how === "fail" && state.attempts >= this.options.retry.maxAttempts;
    if (how === "dead" || spent) state.fate = "dead";
    if (state.fate) this.#lane(message).open.delete(message.offset);
  }

  filed({ message, attempts }) {
    const state = this.messages.get(message.payload);
    const about = `${this.name} dead-lettered ${message.payload}`;
    const expected = state?.fate === "dead" && !state.filed;
    if (!expected && this.lateLetters.delete(message.payload)) return;
    assert(state?.fate === "dead", `${about} for no reason`);
    assertEquals(attempts, state.attempts, about);
    Object.assign(state, { filed: true, fate: "dead" });
    this.#lane(message).open.delete(message.offset);
  }

  /**
   * A new broker repeats nothing that was settled, and shortens no backoff. A message whose letter
   * was still waiting for room is not settled, and comes again with the attempts that had failed.
   */
  reopened() {
    for (const state of this.messages.values()) {
      if (state.fate !== "dead" || state.filed) continue;
      Object.assign(state, { fate: undefined, unfiled: true, notBefore: 0 });
      state.failure = state.earlierFailure;
      this.#lane(state.message).open.add(state.message.offset);
    }
  }

  /** What is unsettled goes into the lanes of the new order. */
  reorder(order) {
    this.options = { ...this.options, order };
    this.lanes.clear();
    for (const { fate, filed, message } of this.messages.values()) {
      if (!fate && !filed) this.#lane(message).open.add(message.offset);
    }
  }

  /** A seek has moved it to `offsets` on `topic`, where it starts afresh. */
  moved(topic, offsets) {
    this.origins[topic] = offsets;
    for (const [payload, { message, fate, filed }] of this.messages) {
      if (message.topic !== topic) continue;
      if (fate === "dead" || filed) this.hasOldLetters = true;
      if (fate === "dead" && !filed) this.lateLetters.add(payload);
      this.messages.delete(payload);
    }
    for (const name of this.lanes.keys()) if (name.startsWith(`${topic}/`)) this.lanes.delete(name);
  }

  /** Whether it is owed that message, and has neither acknowledged nor dead-lettered it. */
  owes(payload, { topic, partition, offset }) {
    if (!this.topics.includes(topic) || offset < this.origins[topic][partition]) return false;
    const state = this.messages.get(payload);
    return state?.fate !== "acknowledged" && !state?.filed;
  }

  /** How many of the accepted publishes it owes. */
  unsettled(publishes) {
    const owed = publishes.filter(({ payload, receipt }) => receipt && this.owes(payload, receipt));
    return owed.length - this.skipped;
  }
}

/**
 * `publishAll` returns no receipts, so this works them out from the order of the calls. Only the
 * `ends` of the partitions tell whether the item that a close interrupted was accepted.
 */
export function inferReceipts(publishes, ends = new Map()) {
  const partitionOf = ({ topic, partition }) => `${topic}/${partition}`;
  const unexplained = new Map(ends);
  for (const { receipt } of publishes.filter(({ receipt }) => receipt)) {
    unexplained.set(partitionOf(receipt), unexplained.get(partitionOf(receipt)) - 1);
  }
  const next = new Map();
  for (const publish of publishes) {
    if (publish.interrupted && !publish.receipt && !publish.refused) {
      const left = unexplained.get(partitionOf(publish.target));
      unexplained.set(partitionOf(publish.target), left - 1);
      if (left > 0) publish.receipt = publish.target;
      else publish.refused = true;
    }
    if (!publish.receipt) continue;
    const partition = partitionOf(publish.receipt);
    const offset = next.get(partition) ?? 0;
    if (publish.target) publish.receipt.offset = offset;
    next.set(partition, offset + 1);
  }
  for (const [partition, end] of ends) assertEquals(end, next.get(partition) ?? 0, partition);
}

/**
 * Offsets follow the order of the calls, with no gap, and what was refused went nowhere. `placeOf`
 * returns a publish's rank in that order, unless it has none, as when it was scheduled.
 */
export function checkPublishes(publishes, consumers, placeOf) {
  for (const { payload, receipt, refused, logged } of publishes) {
    assert(receipt || refused, `Publish ${payload} never settled`);
    if (!refused) continue;
    const came = logged || consumers.some(({ places }) => places.has(payload));
    assert(!came, `Refused ${payload} came`);
  }
  const accepted = publishes.filter(({ refused }) => !refused);
  const ends = new Map();
  const ranks = new Map();
  for (const publish of accepted.sort((a, b) => a.receipt.offset - b.receipt.offset)) {
    const { payload, receipt } = publish;
    const partition = `${receipt.topic}/${receipt.partition}`;
    assertEquals(receipt.offset, ends.get(partition) ?? 0, `The offset of ${payload}`);
    ends.set(partition, receipt.offset + 1);
    const rank = placeOf(publish);
    assert(!(rank <= ranks.get(partition)), `${payload} was overtaken`);
    if (rank !== undefined) ranks.set(partition, rank);
    for (const { places } of consumers.filter(({ places }) => places.has(payload))) {
      assertEquals(places.get(payload), `${partition}/${receipt.offset}`);
    }
  }
}

/** `isDue` tells whether a topic has a due message, one of which may wait past `maxWaiting`. */
export function checkBounds(stats, options, consumers, isDue) {
  assert(stats.deadLetters <= options.deadLetters.capacity, "Too many dead letters");
  for (const { name, held, partitions, waitingPublishers, subscriptions } of stats.topics) {
    const { capacity, retention, maxWaiting } = options.topics[name];
    const history = retention?.messages ?? 0;
    const room = capacity + history;
    const runs = partitions.map(({ start, end }) => end - start);
    const lags = subscriptions.map(({ lag }) => lag);
    const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
    assert(runs.every((run) => run <= room), `${name} holds too much`);
    assert(held >= sum(runs), `${name} holds less than its log`);
    assert(held <= history * runs.length + sum(lags), `${name} holds what no one needs`);
    assert(
      waitingPublishers <= maxWaiting + (isDue(name) ? 1 : 0),
      `Too many publishers wait on ${name}`,
    );
    assert(subscriptions.every((s) => s.inFlight >= 0 && s.lag >= s.inFlight), "Impossible lag");
    assert(
      waitingPublishers === 0 || lags.some((lag) => lag >= room),
      `Publishers wait on ${name}, which has room`,
    );
    for (const { name: reader, lag } of subscriptions) {
      const { options, mayBeRedriven } = consumers.find((consumer) => consumer.name === reader);
      if (options.slow === "skip" || mayBeRedriven) continue;
      assert(lag <= room * runs.length, `${reader} has too much unsettled`);
      assert(held >= lag, `${name} does not hold all that ${reader} needs`);
    }
  }
}
