// Pauses, resumes and seeks a group, and tells its model.

import { assertRejects } from "@std/assert";
import { TOPICS } from "./publisher.ts";

export async function pause(world, group) {
  const rested = world.random.chance(0.5);
  if (rested) await world.settle();
  await world.broker.pause(group.name);
  // Until the next rest, a reader may still be resuming with what it was handed before.
  group.pause ??= { inTransitUntil: rested ? 0 : world.rests + 1 };
}

export async function resume(world, group) {
  group.pause = undefined;
  await world.broker.resume(group.name);
}

/** Picks a `from`, which need not be valid. */
function pickFrom({ random, witness }, { name, partitions: [{ start, end }] }) {
  const recent = witness.log.filter(({ topic }) => topic === name).slice(-8);
  const { id, timestamp = Date.now() } = random.pick(recent)?.logged ?? {};
  const date = new Date(timestamp + random.below(2));
  const offset = Math.max(0, start - 1 + random.below(end - start + 3));
  return random.pick([
    "latest",
    "earliest",
    "earliest",
    date,
    date,
    offset,
    id ? { after: id } : 0,
  ]);
}

/** By partition, where `from` is on one of `count` topics. `undefined` if it has to be refused. */
function locate({ options, witness }, { name, partitions }, from, count) {
  const log = witness.log.map(({ logged }) => logged).filter(({ topic }) => topic === name);
  if (from === "latest") return partitions.map(({ end }) => end);
  if (from === "earliest" || from instanceof Date) {
    const time = from === "earliest" ? 0 : +from;
    return options.topics[name].retention && partitions.map(({ start }, partition) => {
      const older = log.filter((m) => m.partition === partition && m.timestamp < time);
      return Math.max(start, older.length);
    });
  }
  if (count > 1 || partitions.length > 1) return undefined;
  const offset = typeof from === "number" ? from : log.findIndex(({ id }) => id === from.after) + 1;
  return offset >= partitions[0].start && offset <= partitions[0].end ? [offset] : undefined;
}

export async function seek(world, group) {
  const { random } = world;
  const stats = await world.rest();
  const topic = random.pick([undefined, undefined, random.pick(group.topics), random.pick(TOPICS)]);
  const topics = stats.topics
    .filter(({ name }) => group.topics.includes(name) && name === (topic ?? name));
  const from = topics.length > 0 ? pickFrom(world, topics[0]) : "latest";
  const places = topics.map((one) => locate(world, one, from, topics.length));
  const call = () => world.broker.seek(group.name, from, { topic });
  if (topics.length === 0 || places.includes(undefined)) {
    return void await assertRejects(call, Error, "Cannot ");
  }

  const inHand = (name) => [...world.hands].filter((h) => h.consumer === group && h.topic === name);
  if (topics.every((one, index) => isFirm(world, group, one, places[index]))) {
    // A verdict that is not stored yet must not outlive the seek.
    random.pick(inHand(topics[0].name))?.(random.pick(["ack", "put off"]));
  }
  for (const [index, { name }] of topics.entries()) {
    for (const hand of inHand(name)) hand.revoke();
    group.moved(name, places[index]);
  }
  await call();
}

/** Whether a verdict just before the seek would leave the model sure of what the seek does. */
function isFirm({ options }, group, { name, partitions, waitingPublishers }, offsets) {
  const history = options.topics[name].retention?.messages ?? 0;
  const selects = [...group.members].some(({ style }) => style === "select");
  const inHistory = partitions.every(({ end }, partition) => offsets[partition] >= end - history);
  return waitingPublishers === 0 && inHistory && !selects;
}
