// What the promises say must happen, in plain maps. It sees only what a user can.

import { assert, assertEquals } from "@std/assert";

/** The model of one group, or of a subscription outside any. */
export class Consumer {
  /** By payload: `{ message, attempts, inHand, notBefore, fate, filed, place }`. */
  messages = new Map();
  /** By partition or key: the newest payload seen, and whether it is unsettled. */
  lanes = new Map();
  members = new Set();
  /** By topic and partition, the first offset that it is owed. */
  origins;
  skipped = 0;
  mayBeRedriven = false;

  constructor(name, topics, options) {
    Object.assign(this, { name, topics, options });
  }

  #lane({ topic, partition, key, payload }) {
    const within = { partition: "", key: key ?? payload, none: payload }[this.options.order];
    const name = `${topic}/${partition}/${within}`;
    if (!this.lanes.has(name)) this.lanes.set(name, { last: -1, open: new Set() });
    return this.lanes.get(name);
  }

  /** Messages are handed over together: one, or a batch. Payloads rise in call order. */
  delivered(messages, closed) {
    const lane = this.#lane(messages[0]);
    const inBatch = new Set(messages.map(({ payload }) => payload));
    for (const { topic, partition, offset, payload, attempt, key } of messages) {
      const about = `${this.name} got ${payload}, attempt ${attempt}`;
      const first = !this.messages.has(payload);
      if (first) {
        this.#checkFirst(about, { topic, partition, offset });
        const message = { topic, partition, key, payload };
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
        assert(lane.open.has(payload) || payload > lane.last, `${about} out of order`);
        for (const other of lane.open) {
          assert(other > payload || inBatch.has(other), `${about} before ${other} was settled`);
        }
        lane.open.add(payload);
        if (first) lane.last = payload;
      }
      Object.assign(state, { attempts: attempt, inHand: true, fate: undefined, unfiled: false });
      state.place = `${topic}/${partition}/${offset}`;
    }
  }

  /** A message comes for the first time. */
  #checkFirst(about, { topic, partition, offset }) {
    assert(this.topics.includes(topic), `${about} of another topic`);
    assert(offset >= (this.origins?.[topic]?.[partition] ?? 0), `${about} from before its start`);
  }

  /** `how` is "ack", "fail", "put off", "dead" or "withdrawn". */
  concluded(message, how, delay = 0) {
    const state = this.messages.get(message.payload);
    state.inHand = false;
    state.notBefore = Date.now() + delay;
    if (how === "withdrawn" || how === "put off") {
      Object.assign(state, { attempts: state.attempts - 1, fate: undefined });
      if (!state.filed) this.#lane(message).open.add(message.payload);
    }
    if (how === "ack") state.fate = "acknowledged";
    const spent = how === "fail" && state.attempts >= this.options.retry.maxAttempts;
    if (how === "dead" || spent) state.fate = "dead";
    if (state.fate) this.#lane(message).open.delete(message.payload);
  }

  filed({ message, attempts }) {
    const state = this.messages.get(message.payload);
    const about = `${this.name} dead-lettered ${message.payload}`;
    assert(state.fate === "dead", `${about} for no reason`);
    assertEquals(attempts, state.attempts, about);
    Object.assign(state, { filed: true, fate: "dead" });
    this.#lane(message).open.delete(message.payload);
  }

  /**
   * A new broker repeats nothing that was settled, and shortens no backoff. A message whose letter
   * was still waiting for room is not settled, and comes again with the attempts that had failed.
   */
  reopened() {
    for (const state of this.messages.values()) {
      if (state.fate !== "dead" || state.filed) continue;
      Object.assign(state, { fate: undefined, unfiled: true, notBefore: 0 });
      this.#lane(state.message).open.add(state.message.payload);
    }
  }

  /** What is unsettled goes into the lanes of the new order. */
  reorder(order) {
    this.options = { ...this.options, order };
    this.lanes.clear();
    for (const { fate, filed, message } of this.messages.values()) {
      if (!fate && !filed) this.#lane(message).open.add(message.payload);
    }
  }

  /** The accepted publishes that it is owed and has neither acknowledged nor dead-lettered. */
  unsettled(publishes, topics = this.topics) {
    return publishes.filter(({ payload, receipt }) => {
      if (!receipt || !topics.includes(receipt.topic)) return false;
      if (receipt.offset < this.origins[receipt.topic][receipt.partition]) return false;
      const state = this.messages.get(payload);
      return state?.fate !== "acknowledged" && !state?.filed;
    }).length - this.skipped;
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

/** Offsets follow the order of the calls, with no gap, and what was refused went nowhere. */
export function checkPublishes(publishes, consumers) {
  const ends = new Map();
  for (const { payload, receipt, refused } of publishes) {
    assert(receipt || refused, `Publish ${payload} never settled`);
    if (refused) {
      assert(consumers.every(({ messages }) => !messages.has(payload)), `Refused ${payload} came`);
      continue;
    }
    const partition = `${receipt.topic}/${receipt.partition}`;
    assertEquals(receipt.offset, ends.get(partition) ?? 0, `The offset of ${payload}`);
    ends.set(partition, receipt.offset + 1);
    for (const { messages } of consumers.filter(({ messages }) => messages.has(payload))) {
      assertEquals(messages.get(payload).place, `${partition}/${receipt.offset}`);
    }
  }
}

export function checkBounds(stats, options, consumers) {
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
    assert(waitingPublishers <= maxWaiting, `Too many publishers wait on ${name}`);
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
