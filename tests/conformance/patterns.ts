// Patterns and topics come and go at random, and a plain model says who gets what.

import { assertEquals } from "@std/assert";
import { range, seeded } from "../support/data.ts";
import { test } from "./harness.ts";

const WORDS = ["a", "b", "a*", "__proto__"];
const MAX_TOPICS = 8;
/** Topics that are named or configured are never forgotten, so there must be few. */
const PINNED = ["a", "a.b", "b.a.b"];

function matches(pattern, topic) {
  const wanted = pattern.split(".");
  const parts = topic.split(".");
  const fits = wanted.at(-1) === ">"
    ? parts.length >= wanted.length
    : parts.length === wanted.length;
  return fits && wanted.every((part, n) => part === ">" || part === "*" || part === parts[n]);
}

async function compareWithModel(broker, random) {
  const draw = (words) => range(1 + random.below(3)).map(() => random.pick(words));
  const anyTopic = () => draw(WORDS).join(".");
  const anyPattern = () => {
    const parts = draw([...WORDS, "*", "*"]);
    if (random.chance(0.3)) parts[parts.length - 1] = ">";
    return parts.join(".");
  };
  let live = [];
  const got = [];
  const readersOf = (topic) => {
    const readers = live.filter(({ match, named }) => matches(match ?? named, topic));
    return readers.map(({ name }) => name).sort();
  };
  const subscribe = (name, { match, named }) => {
    const group = random.chance(0.3) ? name : undefined;
    const handler = ({ topic }) => got.push(`${name} ${topic}`);
    const subscription = broker.subscribe(named ?? { match }, handler, { name, group });
    live.push({ name, match, named, group, subscription });
  };

  for (const step of range(300)) {
    const roll = random.below(100);
    if (roll < 22) subscribe(`s${step}`, { match: anyPattern() });
    else if (roll < 25) subscribe(`s${step}`, { named: random.pick(PINNED) });
    else if (roll < 27) await broker.createTopic(random.pick(PINNED));
    else if (roll < 42 && live.length > 0) {
      const [{ group, subscription }] = live.splice(random.below(live.length), 1);
      if (group) await broker.deleteGroup(group);
      else subscription.unsubscribe();
    } else if (roll < 50) {
      const topic = random.pick((await broker.stats()).topics)?.name ?? anyTopic();
      await broker.deleteTopic(topic);
      live = live.filter(({ named }) => named !== topic);
    } else {
      const topic = anyTopic();
      await broker.publish(topic, step);
      await broker.drain();
      assertEquals(got.splice(0).sort(), readersOf(topic).map((name) => `${name} ${topic}`));
    }
    if (step % 10 !== 0) continue;
    for (const { name, subscriptions } of (await broker.stats()).topics) {
      assertEquals(subscriptions.map(({ name }) => name).sort(), readersOf(name));
    }
  }
}

for (const seed of range(4)) {
  test(`patterns match as topics and subscriptions come and go, seed ${seed}`, "owner", (t) => {
    return compareWithModel(t.open({ maxTopics: MAX_TOPICS }), seeded(seed));
  });
}
