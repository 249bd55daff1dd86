// Schedules, replaces and cancels, and models what is waiting.
//
// The witness shows what has been published. One that was dropped as a duplicate shows only in the
// count of `stats`, so the model is brought up to date at rest, in `check`.

import { assert, assertEquals } from "@std/assert";
import { LONG_BACKOFF } from "./member.ts";
import { TOPICS } from "./publisher.ts";

const IDS = [undefined, undefined, "p", "p", "q"];
const DELAYS = [0, 0, 0, 5, 5, 30, 30, 60, 200, LONG_BACKOFF];

const byDueOrder = (a, b) => a.at - b.at || a.payload - b.payload;
const drop = (publish, why) => Object.assign(publish, { refused: true, why });

export class Schedule {
  /** The records of those that were waiting at the last check or came since, in due order. */
  waiting = [];
  /** The calls of `unschedule` since the last check. */
  #cancels = [];
  #checked;

  constructor(world) {
    this.world = world;
    this.#checked = world.moment();
  }

  due(topic?) {
    return this.waiting.filter((p) => p.at <= Date.now() && p.topic === (topic ?? p.topic));
  }

  add(topic, delay = this.world.random.pick(DELAYS)) {
    const { world, world: { random } } = this;
    const publish = world.publisher.record(topic, undefined, random.chance(0.3));
    const { payload, key, idempotencyKey } = publish;
    const id = random.pick(IDS);
    const at = Date.now() + delay;
    const time = delay === 0 ? at - random.pick([0, 1000]) : at;
    const when = random.pick([{ delay }, { at: time }, { at: new Date(time) }]);
    const replaced = this.#named(topic, id).filter(({ at }) => at > Date.now());
    for (const earlier of this.#take(replaced)) drop(earlier, "replaced");
    this.waiting.push(Object.assign(publish, { id, at }));
    this.waiting.sort(byDueOrder);
    const scheduling = world.broker.schedule(topic, payload, { ...when, id, key, idempotencyKey });
    world.expect(
      scheduling.then((receipt) => {
        assertEquals(receipt, { id: publish.id ??= receipt.id, topic, at });
      }, (error) => world.fail(error)),
    );
  }

  /** Cancels one that is waiting, or tries an id that may be gone. */
  cancelAny(rested) {
    const { random, publishes } = this.world;
    const { topic, id } = random.pick(random.pick([this.due(), this.waiting, publishes])) ?? {};
    this.cancel(topic ?? random.pick(TOPICS), id ?? "p", rested);
  }

  /** Unless the model has just `rested`, those that are due may have gone out already. */
  cancel(topic, id, rested) {
    const { world } = this;
    const withdrawn = world.moment();
    const targets = this.#take(this.#named(topic, id));
    const cancel = { id, targets };
    for (const target of targets) {
      target.withdrawn = withdrawn;
      if (rested || target.at > Date.now()) drop(target, "cancelled");
    }
    this.#cancels.push(cancel);
    world.expect(world.broker.unschedule(topic, id).then((answer) => cancel.answer = answer));
  }

  #named(topic, id) {
    return this.waiting.filter((p) => p.topic === topic && p.id === id && id !== undefined);
  }

  #take(publishes) {
    this.waiting = this.waiting.filter((publish) => !publishes.includes(publish));
    return publishes;
  }

  #mayBeDuplicate(publish) {
    const { time, rests } = this.#checked;
    const moment = { time: Math.max(time, publish.at), rests };
    return this.world.keys.originalsOf(publish, moment).length > 0;
  }

  #checkCancel({ id, targets, answer }) {
    const unpublished = targets.filter(({ logged }) => !logged);
    const caught = unpublished.filter((target) => target.refused || !this.#mayBeDuplicate(target));
    const possible = answer === true ? unpublished.length > 0 : caught.length === 0;
    assert(typeof answer === "boolean" && possible, `Unscheduling ${id} answered ${answer}`);
    for (const target of unpublished) drop(target, "cancelled");
  }

  /** Compares with `stats` at rest. If the broker is closed, `closedAt` is when that was asked. */
  check(stats, closedAt?) {
    for (const cancel of this.#cancels.splice(0)) this.#checkCancel(cancel);
    for (const { name, scheduled, waitingPublishers } of stats.topics) {
      const all = this.waiting.filter(({ topic }) => topic === name);
      assert(scheduled <= all.length, `${name} has ${scheduled} scheduled, of ${all.length}`);
      for (const gone of this.#take(all.splice(0, all.length - scheduled))) {
        assert(gone.at <= (closedAt ?? Date.now()), `${gone.payload} left the schedule early`);
        if (gone.logged) continue;
        assert(this.#mayBeDuplicate(gone), `Scheduled ${gone.payload} was lost or overtaken`);
        drop(gone, "a duplicate");
      }
      const passed = all.find(({ logged }) => logged);
      assert(!passed, `${passed?.payload} is published and still scheduled, or out of turn`);
      const late = closedAt === undefined && all[0]?.at <= Date.now() && waitingPublishers === 0;
      assert(!late, `${all[0]?.payload} is due, and does not wait for room`);
    }
    this.#checked = this.world.moment();
  }

  /** The run is over. What is left stays unpublished, and the rest went out in due order. */
  finish() {
    for (const left of this.waiting) assert(!drop(left, "left").logged, `${left.payload} came`);
    const published = this.world.witness.log.filter(({ at }) => at !== undefined).sort(byDueOrder);
    const newest = new Map();
    for (const { payload, logged: { topic, partition, offset, timestamp } } of published) {
      const lane = `${topic}/${partition}`;
      const inTurn = offset > (newest.get(lane) ?? -1) && timestamp >= (newest.get(topic) ?? 0);
      assert(inTurn, `Scheduled ${payload} was published out of turn`);
      newest.set(lane, offset).set(topic, timestamp);
    }
  }
}
