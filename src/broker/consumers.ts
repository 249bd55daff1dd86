import { Consumer } from "../delivery/consumer.ts";
import type { Context } from "../delivery/context.ts";
import type { Member } from "../delivery/member.ts";
import type { GroupSpec, StartPosition, Store, StoredGroup, Topic } from "../storage/engine.ts";
import type { LetterRef } from "../storage/entry.ts";
import { disagreement, nameInUse } from "../storage/errors.ts";
import { NameIndex } from "./name_index.ts";
import { isSame, namesOf, overlap, type Selector, selects } from "../storage/selector.ts";
import { assignmentsOf, type OpenTopics, type TopicHandle } from "./topics.ts";

/** Assigns topics to a broker's consumers, as either come and go. */
export class Consumers {
  readonly #context: Context;
  readonly #store: Store;
  readonly #topics: OpenTopics;
  /** Those that may want a topic that is not open: by a pattern, or by a name that was deleted. */
  readonly #seeking = new NameIndex<Consumer>();
  /** New ones that wait for storage before they start. */
  readonly #reserved = new Set<Consumer>();

  constructor(context: Context, store: Store, topics: OpenTopics) {
    this.#context = context;
    this.#store = store;
    this.#topics = topics;
  }

  /** Keeps the name of a new consumer until it can start. */
  reserve(consumer: Consumer): void {
    this.#context.claimName(consumer.name, consumer);
    this.#reserved.add(consumer);
  }

  /** Returns whether it has yet to start: it has not ended, and no other broker has made its group. */
  unreserve(consumer: Consumer): boolean {
    return this.#reserved.delete(consumer) && this.#context.find(consumer.name) === consumer;
  }

  /** The group of that name, unless it is only reserved by a later call. */
  startedGroup(name: string): Consumer | undefined {
    const group = this.#context.findGroup(name);
    return group && this.#reserved.has(group) ? undefined : group;
  }

  /** An earlier call, or another broker, makes the group. A reservation that disagrees fails. */
  takeReserved(spec: GroupSpec): Consumer | undefined {
    const group = this.#context.findGroup(spec.name);
    if (group === undefined || !this.#reserved.delete(group)) return undefined;
    if (spec.order === group.order && isSame(spec.topics, group.topics)) return group;
    group.end({ error: disagreement(group.topics, spec) });
    return undefined;
  }

  /** Has a new consumer read the `named` topics, or those that its pattern matches. */
  start(consumer: Consumer, named: readonly TopicHandle[], from: StartPosition): void {
    this.#attach(consumer, named, from);
    if (consumer.grouped) this.#store.saveGroup(consumer);
  }

  #attach(consumer: Consumer, named: readonly TopicHandle[], from: StartPosition): void {
    const { name, topics } = consumer;
    this.#context.claimName(name, consumer);
    if ("match" in topics) {
      for (const name of this.#topics.matching(topics.match)) {
        consumer.assign(this.#topics.openPastLimit(name).topic, from, false);
      }
      this.#seeking.addPattern(topics.match, consumer);
    }
    consumer.start(named.map(({ topic }) => topic), from);
  }

  /** Brings back the stored groups, which hold publishers back before anyone joins them. */
  restore(): void {
    for (const spec of this.#store.groups()) this.#restore(spec);
  }

  #restore(spec: StoredGroup, group = new Consumer(this.#context, spec, "group")): void {
    const named = namesOf(spec.topics).map((name) => this.#topics.openPastLimit(name));
    group.setPaused(spec.paused);
    this.#attach(group, named, "latest");
  }

  /** Another broker has made or changed a group. What subscribed here too late to know of it fails. */
  follow(spec: StoredGroup): void {
    const reserved = this.takeReserved(spec);
    if (reserved) return this.#restore(spec, reserved);
    const group = this.#context.findGroup(spec.name);
    if (group === undefined) {
      const rival = this.#context.find(spec.name);
      for (const member of rival?.members ?? []) {
        if (member.name === spec.name) member.end({ error: nameInUse(member.topics, spec.name) });
      }
      return this.#restore(spec);
    }
    if (spec.order !== group.order && !group.unused) {
      group.end({ error: disagreement(group.topics, spec) });
      return this.#restore(spec);
    }
    group.setPaused(spec.paused);
    if (spec.order !== group.order) group.setOrder(spec.order);
    const { topics } = spec;
    if (isSame(topics, group.topics)) return;
    for (const member of group.members) member.keepTopics();
    for (const name of "match" in topics ? this.#topics.matching(topics.match) : topics) {
      const { topic } = this.#topics.openPastLimit(name);
      if (!selects(group.topics, name)) group.assign(topic, "latest", false);
    }
    this.setTopics(group, topics);
  }

  /** Opens a topic that another broker has written to, if a consumer wants it. */
  offer(name: string): void {
    if (!this.#seeking.patternsFor(name).some(({ topics }) => selects(topics, name))) return;
    this.#topics.evictOne();
    this.#topics.openPastLimit(name);
  }

  /** Takes up the schedules of the topics that a new member reads. */
  takeUp({ assignments }: Member): void {
    for (const { topic } of assignments) this.#topics.use(this.#topics.find(topic.name)!);
  }

  /** Gives a group other topics or another order. If that cannot be stored, nothing changes. */
  change(group: Consumer, spec: GroupSpec, added: readonly Topic[], from: StartPosition): void {
    const before = new Set(group.assignments);
    const { topics } = spec;
    const topicsDiffer = !isSame(topics, group.topics);
    // First, or a member that is waiting would be given the messages of the new topics.
    if (topicsDiffer) group.members.forEach((member) => member.keepTopics());
    try {
      for (const topic of added) {
        group.assign(topic, from, !("match" in topics))?.catch((error) => group.end({ error }));
      }
      this.#store.saveGroup({ ...spec, paused: group.paused });
    } catch (error) {
      for (const assignment of group.assignments) {
        if (!before.has(assignment)) group.unassign(assignment);
      }
      throw error;
    }
    if (topicsDiffer) this.setTopics(group, topics);
    if (spec.order !== group.order) group.setOrder(spec.order);
  }

  /** Has a group let go of what `topics` leaves out, and ends members that read nothing else. */
  setTopics(group: Consumer, topics: Selector): void {
    this.stopSeeking(group);
    group.setTopics(topics);
    if ("match" in topics) this.#seeking.addPattern(topics.match, group);
    for (const assignment of group.assignments) {
      if (!selects(topics, assignment.topic.name)) group.unassign(assignment);
    }
    for (const member of group.members) {
      if (!overlap(member.topics, topics)) member.stop();
    }
  }

  /** `consumer` no longer wants the topics that it has now. */
  stopSeeking(consumer: Consumer): void {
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
      consumer.assign(topic, "latest", false)?.catch((error) => consumer.end({ error }));
      if (consumer.reads(topic.name)) this.#topics.use(this.#topics.find(topic.name)!);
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
    if (consumer === undefined || !selects(consumer.topics, topic)) return false;
    return consumer.reads(topic);
  }

  /** Sends a letter to its subscription. A topic that was evicted or deleted opens again for it. */
  redrive(letter: LetterRef): boolean {
    const { subscription, topic } = letter;
    if (!this.reads(subscription, topic)) return false;
    const assignment = assignmentsOf(this.#topics.openPastLimit(topic))
      .find(({ consumer }) => consumer === this.#context.find(subscription));
    return assignment !== undefined && this.#context.deadLetters.redrive(letter, assignment);
  }
}
