// Compares what `pending` and `stats` say at rest with the model.

import { assert, assertEquals } from "@std/assert";

/** Above any backoff that the scenario's retry options give. */
const MAX_BACKOFF = 100;

/** `consumers` are all that there have been, and `live` those that have not ended. */
export function checkPending(pending, consumers, live) {
  const times = pending.map(({ message }) => message.timestamp);
  assertEquals(times, times.toSorted((a, b) => a - b), "pending is not oldest first");
  const listed = new Map(pending.map((one) => [`${one.subscription} ${one.message.payload}`, one]));
  assertEquals(listed.size, pending.length, "pending lists a message twice");
  for (const consumer of consumers) {
    for (const [payload, state] of consumer.messages) {
      const { inHand, failure, fate, filed, unfiled } = state;
      if (fate === "acknowledged" || !inHand && !failure) continue;
      if (fate === "dead" && filed && !consumer.mayBeRedriven) continue;
      const about = `${consumer.name} ${payload}`;
      const one = listed.get(about);
      listed.delete(about);
      // A user is not told which retry was skipped, or when a redriven letter went back to the store.
      const mayBeGone = !live.includes(consumer) ||
        !inHand && (filed || unfiled || consumer.options.slow === "skip");
      assert(one || mayBeGone, `pending leaves out ${about}`);
      if (one && !unfiled) checkOne(one, state, about);
    }
  }
  assertEquals([...listed.keys()], [], "pending lists too much");
}

function checkOne({ attempts, error, retryAt }, state, about) {
  const { inHand, fate, filed, failure, notBefore } = state;
  assertEquals(attempts, state.attempts - (inHand ? 1 : 0), `The attempts of pending ${about}`);
  assertEquals(retryAt === null, inHand || fate === "dead", `Whether ${about} is in hand`);
  if (filed) return;
  if (failure?.error) assertEquals(error, failure.error, `The error of pending ${about}`);
  else if (fate !== "dead") assertEquals(error instanceof Object, !!failure, `${about}: ${error}`);
  if (retryAt === null) return;
  const latest = Math.max(Date.now(), notBefore + (failure.error ? 0 : MAX_BACKOFF));
  assert(retryAt >= Math.max(Date.now(), notBefore) && retryAt <= latest, `The retry of ${about}`);
}

/** `log` has the record of every message that was published. */
export function checkSubscriptions(stats, consumers, log) {
  for (const { name: topic, subscriptions } of stats.topics) {
    for (const consumer of consumers.filter(({ topics }) => topics.includes(topic))) {
      const about = `${consumer.name} on ${topic}`;
      const { paused, lag, oldestAt } = subscriptions.find(({ name }) => name === consumer.name);
      assertEquals(paused, consumer.pause !== undefined, `Whether ${about} is paused`);
      const times = log
        .filter(({ payload, logged }) => logged.topic === topic && consumer.owes(payload, logged))
        .map(({ logged }) => logged.timestamp);
      const [expected, actual] = [Math.min(...times), oldestAt ?? Infinity];
      if (consumer.options.slow === "skip") {
        if (consumer.mayBeRedriven) continue;
        assert(actual >= expected && (lag === 0) === (oldestAt === null), `The oldest of ${about}`);
      } else if (consumer.mayBeRedriven) {
        assert(actual <= expected && lag >= times.length, `The oldest and lag of ${about}`);
      } else {assertEquals(
          [actual, lag],
          [expected, times.length],
          `The oldest and lag of ${about}`,
        );}
    }
  }
}
