import type { Store, Topic } from "../storage/engine.ts";
import type { Consumer } from "./consumer.ts";
import type { DeadLetterQueue } from "./dead_letter_queue.ts";
import type { Member } from "./member.ts";
import type { Monitor } from "./monitor.ts";
import type { Stalls } from "./stalls.ts";

interface Services {
  readonly monitor: Monitor;
  readonly stalls: Stalls;
  readonly deadLetters: DeadLetterQueue;
  readonly store: Store;
  readonly closeTimeout: number;
  readonly onConsumerEnded: (consumer: Consumer) => void;
  /** A member has joined or left. */
  readonly onMembersChanged: (consumer: Consumer) => void;
  /** A consumer has gained or lost the topic. */
  readonly onReadersChanged: (topic: Topic) => void;
  /** Another broker has deleted the topic. */
  readonly onTopicDeleted: (name: string) => void;
  /** Another broker has taken the topic out of the group. */
  readonly onTopicLeftOut: (group: Consumer, topic: string) => void;
}

export interface Context extends Services {}

/** What the consumers of one broker share: its services, the names in use, and how it is closing. */
export class Context {
  readonly #members = new Set<Member>();
  /** Live consumers, by their own names and by those of their members. */
  readonly #byName = new Map<string, Consumer>();
  #drains = 0;
  #halted = false;
  #closed = false;

  constructor(services: Services) {
    Object.assign(this, services);
  }

  /** The members that are subscribed, and those whose work a drain still has to wait for. */
  get members(): ReadonlySet<Member> {
    return this.#members;
  }

  track(member: Member): void {
    this.#members.add(member);
  }

  forget(member: Member): void {
    this.#members.delete(member);
  }

  get consumers(): Set<Consumer> {
    return new Set(this.#byName.values());
  }

  find(name: string): Consumer | undefined {
    return this.#byName.get(name);
  }

  /** Unlike `find`, it does not go by the names of members. */
  findGroup(name: string): Consumer | undefined {
    const consumer = this.#byName.get(name);
    return consumer?.grouped && consumer.name === name ? consumer : undefined;
  }

  claimName(name: string, consumer: Consumer): void {
    this.#byName.set(name, consumer);
  }

  releaseName(name: string, consumer: Consumer): void {
    if (this.#byName.get(name) === consumer) this.#byName.delete(name);
  }

  /** Whether a drain of the whole broker is under way. */
  get draining(): boolean {
    return this.#drains > 0;
  }

  countDrains(change: number): void {
    this.#drains += change;
  }

  /** Whether handlers and loops get no more messages, because the broker is closing. */
  get halted(): boolean {
    return this.#halted;
  }

  /** Whether the broker has closed. No timer is started any more. */
  get closed(): boolean {
    return this.#closed;
  }

  halt(): void {
    this.#halted = true;
    for (const { consumer } of this.members) consumer.changed();
  }

  close(): void {
    this.#closed = this.#halted = true;
    this.deadLetters.close();
  }

  /** Lets a loop start on a subscription that closing has left readable, as it does in memory. */
  liftHalt(): void {
    this.#halted = false;
  }
}
