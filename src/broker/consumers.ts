import { Consumer } from "../delivery/consumer.ts";
import type { Context } from "../delivery/context.ts";
import type { StartPosition, Store, Topic } from "../storage/engine.ts";
import type { Letter } from "../storage/entry.ts";
import { NameIndex } from "./name_index.ts";
import { selects } from "./selector.ts";
import { assignmentsOf, type OpenTopics, type TopicHandle } from "./topics.ts";

/** Assigns topics to a broker's consumers, as either come and go. */
export class Consumers {
  readonly #context: Context;
  readonly #store: Store;
  readonly #topics: OpenTopics;
  /** Those that may want a topic that is not open: by a pattern, or by a name that was deleted. */
  readonly #seeking = new NameIndex<Consumer>();

  constructor(context: Context, store: Store, topics: OpenTopics) {
    this.#context = context;
    this.#store = store;
    this.#topics = topics;
  }

  /** Has a new consumer read the `named` topics, or those that its pattern matches. */
  start(consumer: Consumer, named: readonly TopicHandle[], from: StartPosition): void {
    const { name, topics } = consumer;
    this.#context.claimName(name, consumer);
    if ("match" in topics) {
      for (const name of this.#topics.matching(topics.match)) {
        consumer.assign(this.#topics.openPastLimit(name).topic, from);
      }
      this.#seeking.addPattern(topics.match, consumer);
    }
    consumer.start(named.map(({ topic }) => topic), from);
    if (consumer.grouped) this.#store.saveGroup(consumer);
  }

  /** Brings back the stored groups, which hold publishers back before anyone joins them. */
  restore(): void {
    for (const spec of this.#store.groups()) {
      const names = "match" in spec.topics ? [] : spec.topics;
      const named = names.map((name) => this.#topics.openPastLimit(name));
      this.start(new Consumer(this.#context, spec, "group"), named, "latest");
    }
  }

  ended(consumer: Consumer): void {
    const { topics } = consumer;
    if ("match" in topics) return this.#seeking.delete(topics.match, consumer);
    for (const name of topics) {
      this.#seeking.delete(name, consumer);
      // It may be evicted from now on.
      const handle = this.#topics.find(name);
      if (handle) this.#topics.touch(handle);
    }
  }

  topicOpened(topic: Topic): void {
    for (const consumer of new Set(this.#seeking.patternsFor(topic.name))) {
      if (!selects(consumer.topics, topic.name)) continue;
      consumer.assign(topic, "latest")?.catch((error) => consumer.end({ error }));
    }
  }

  /** Lets go of a topic, and ends those that read nothing else. Returns the groups among them. */
  dropTopic(handle: TopicHandle): string[] {
    const groups: string[] = [];
    for (const { consumer } of this.#topics.drop(handle)) {
      const { topics } = consumer;
      if ("match" in topics) continue;
      if (topics.length > 1) {
        this.#seeking.addPattern(handle.topic.name, consumer);
      } else {
        consumer.end();
        if (consumer.grouped) groups.push(consumer.name);
      }
    }
    return groups;
  }

  /** Whether a live subscription of that name reads the topic. */
  reads(name: string, topic: string): boolean {
    const consumer = this.#context.find(name);
    return consumer !== undefined && consumer.hasMembers && selects(consumer.topics, topic);
  }

  /** Sends a letter to its subscription. A topic that was evicted or deleted opens again for it. */
  redrive(letter: Letter): boolean {
    const { subscription, entry: { topic } } = letter;
    if (!this.reads(subscription, topic)) return false;
    const assignment = assignmentsOf(this.#topics.openPastLimit(topic))
      .find(({ consumer }) => consumer === this.#context.find(subscription));
    return assignment !== undefined && this.#context.deadLetters.redrive(letter, assignment);
  }
}
