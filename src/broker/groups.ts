import { cannot } from "../base/check.ts";
import { show } from "../base/show.ts";
import type { Context } from "../delivery/context.ts";
import { Group, type Roster } from "../delivery/group.ts";
import type { Member } from "../delivery/member.ts";
import type { Tap } from "../delivery/tap.ts";
import type { Store } from "../storage/engine.ts";
import type { GroupSpec, StartPosition } from "../storage/follower.ts";
import type { Topic } from "../storage/topic.ts";
import { labelOf, selects } from "./selector.ts";
import type { Slot, Topics } from "./topics.ts";

/** A broker's live groups and subscriptions: their names, and which topics they follow. */
export class Groups implements Roster {
  readonly members: Set<Member> = new Set();
  readonly #store: Store;
  readonly #topics: Topics;
  /** By the group's own name, and by the name of each member. */
  readonly #byName = new Map<string, Group>();
  /** Those that may want a topic that is not open. Only a new topic is checked against them. */
  readonly #seeking = new Set<Group>();

  constructor(store: Store, topics: Topics) {
    this.#store = store;
    this.#topics = topics;
    topics.onOpen = (topic) => this.#offer(topic);
  }

  all(): Set<Group> {
    return new Set(this.#byName.values());
  }

  find(name: string): Group | undefined {
    return this.#byName.get(name);
  }

  /** Whether a live subscription of that name reads the topic. */
  reads(name: string, topic: string): boolean {
    const group = this.#byName.get(name);
    return group !== undefined && group.members.size > 0 && selects(group.spec.topics, topic);
  }

  /** Where a redriven letter goes. A topic that was forgotten or deleted opens again for it. */
  findTap(name: string, topic: string): Tap | undefined {
    if (!this.reads(name, topic)) return undefined;
    const slot = this.#topics.get(topic, "redrive");
    this.#topics.open([slot], true);
    return slot.taps.find(({ group }) => group === this.#byName.get(name));
  }

  /** The group that a member called `name` would join, if it exists. Throws if it may not. */
  toJoin(spec: GroupSpec, name: string, shared: boolean): Group | undefined {
    const refuse = (reason: string) =>
      new TypeError(`${cannot("subscribe to", labelOf(spec.topics))}: ${reason}`);
    for (const wanted of [spec.name, name]) {
      const owner = this.#byName.get(wanted);
      if (owner && !(shared && owner.shared && owner.spec.name === spec.name)) {
        throw refuse(`the name ${show(wanted)} is in use`);
      }
    }
    const group = this.#byName.get(spec.name);
    if (group === undefined) return undefined;
    const { topics, order } = group.spec;
    if (order === spec.order && JSON.stringify(topics) === JSON.stringify(spec.topics)) {
      return group;
    }
    throw refuse(
      `members of a group must agree on topics and order, and ${show(spec.name)} reads ` +
        `${show(labelOf(topics))} in ${order} order. To change that, delete the group first`,
    );
  }

  name(name: string, group: Group): void {
    this.#byName.set(name, group);
  }

  /** Has a new group follow the topics that it names, as `slots`, or that it matches. */
  found(group: Group, slots: readonly Slot[], from: StartPosition): void {
    const { spec } = group;
    this.name(spec.name, group);
    if ("match" in spec.topics) {
      const open = this.#topics.all().map(({ topic }) => topic.name);
      for (const name of new Set([...open, ...this.#store.topicNames?.() ?? []])) {
        if (!selects(spec.topics, name)) continue;
        const slot = this.#topics.get(name, "subscribe");
        this.#topics.open([slot], true);
        group.follow(slot.topic, from);
      }
      this.#seeking.add(group);
    }
    const pending = slots.flatMap(({ topic }) => group.follow(topic, from) ?? []);
    if (pending.length > 0) group.registering = Promise.all(pending);
    if (group.shared) this.#store.saveGroup?.(spec);
  }

  /** Brings back the stored groups, which hold publishers back before anyone joins them. */
  restore(context: Context): void {
    for (const spec of this.#store.groups?.() ?? []) {
      const names = "match" in spec.topics ? [] : spec.topics;
      const slots = names.map((name) => this.#topics.get(name, "subscribe"));
      this.#topics.open(slots, true);
      this.found(new Group(context, this, spec, true, false), slots, "latest");
    }
  }

  #offer(topic: Topic): void {
    for (const group of this.#seeking) {
      if (!selects(group.spec.topics, topic.name)) continue;
      group.follow(topic, "latest")?.catch((error) => group.end({ error }));
    }
  }

  /** Lets go of a topic, and ends those that read nothing else. Gives the groups among them. */
  dropTopic(slot: Slot): string[] {
    const ended: string[] = [];
    for (const { group } of this.#topics.drop(slot)) {
      if ("match" in group.spec.topics || group.spec.topics.length > 1) this.#seeking.add(group);
      else {
        group.end();
        if (group.shared) ended.push(group.spec.name);
      }
    }
    return ended;
  }

  left(name: string, group: Group): void {
    if (name === group.spec.name || group.members.values().some((m) => m.name === name)) return;
    if (this.#byName.get(name) === group) this.#byName.delete(name);
  }

  ended(group: Group): void {
    const { name, topics } = group.spec;
    if (this.#byName.get(name) === group) this.#byName.delete(name);
    this.#seeking.delete(group);
    for (const topic of "match" in topics ? [] : topics) {
      const slot = this.#topics.find(topic);
      if (slot) this.#topics.touch(slot);
    }
  }
}
