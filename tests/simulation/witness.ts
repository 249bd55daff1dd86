// A group that acknowledges every message at once. It is how the model learns what is in the log,
// since a scheduled message gives no receipt. It reads with `receive`, which goes on during a close.

import { assert, assertEquals } from "@std/assert";
import { TOPICS } from "./publisher.ts";

export class Witness {
  name = "witness";
  options = {};
  /** The record of each message, as they were seen. Its `logged` is what a receipt would say. */
  log = [];
  #ends = new Map();

  constructor(world) {
    this.world = world;
  }

  /** Called for each new broker, which thereby takes up the schedules. */
  join() {
    this.world.expect(this.#read(this.world.broker.subscribe(TOPICS, { group: this.name })));
  }

  async #read(subscription) {
    for (let message; (message = await subscription.receive());) {
      message.ack();
      this.world.check(() => this.#see(message));
    }
  }

  #see({ id, topic, partition, offset, timestamp, key, payload }) {
    const publish = this.world.publishes[payload];
    assert(!publish.logged, `${payload} was published twice`);
    assert(!publish.refused, `${payload} was published, though ${publish.why ?? "refused"}`);
    assertEquals([topic, key], [publish.topic, publish.key], `The topic and key of ${payload}`);
    assertEquals(offset, this.#ends.get(`${topic}/${partition}`) ?? 0, `The offset of ${payload}`);
    this.#ends.set(`${topic}/${partition}`, offset + 1);
    publish.logged = { id, topic, partition, offset, timestamp };
    publish.stored ??= this.world.moment();
    this.log.push(publish);
    if (publish.at === undefined) return;
    assert(Math.min(timestamp, Date.now()) >= publish.at, `${payload} was published early`);
    publish.receipt = publish.logged;
  }

  /** Completes the records of `publishAll` from the log. The `ends` are unknown for a closed file. */
  fillReceipts(ends) {
    for (const [partition, end] of ends ?? []) {
      assertEquals(this.#ends.get(partition) ?? 0, end, `The end of ${partition}`);
    }
    for (const publish of this.world.publishes) {
      const { payload, receipt, logged, target, idempotencyKey } = publish;
      if (!target) {
        if (receipt && (logged || ends)) assertEquals(receipt, logged, `The receipt of ${payload}`);
      } else if (logged) {
        assertEquals(logged.partition, target.partition, `The partition of ${payload}`);
        publish.receipt = logged;
      } else if (receipt) {
        assert(idempotencyKey, `${payload} was accepted, and is not in the log`);
        Object.assign(publish, { receipt: undefined, refused: true, duplicate: true });
      } else if (publish.interrupted) publish.refused = true;
    }
  }
}
