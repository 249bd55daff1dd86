import type { SharedStorage } from "../storage/engine.ts";
import type { Consumer } from "./consumer.ts";
import type { DeadLetterQueue } from "./dead_letter_queue.ts";
import type { Member } from "./member.ts";
import type { Monitor } from "./monitor.ts";

type Services = Pick<
  Context,
  "monitor" | "deadLetters" | "shared" | "closeTimeout" | "onConsumerEnded" | "onTopicDeleted"
>;

/** What the consumers of one broker share. */
export class Context {
  declare readonly monitor: Monitor;
  declare readonly deadLetters: DeadLetterQueue;
  declare readonly shared: SharedStorage | undefined;
  declare readonly closeTimeout: number;
  declare readonly onConsumerEnded: (consumer: Consumer) => void;
  /** Another broker has deleted the topic. */
  declare readonly onTopicDeleted: (name: string) => void;
  /** The members that are subscribed, and those whose work a drain still has to wait for. */
  readonly members: Set<Member> = new Set();
  /** Live consumers, by their own names and by those of their members. */
  readonly #byName = new Map<string, Consumer>();
  #drains = 0;
  #halted = false;
  #closed = false;

  constructor(services: Services) {
    Object.assign(this, services);
  }

  get consumers(): Set<Consumer> {
    return new Set(this.#byName.values());
  }

  find(name: string): Consumer | undefined {
    return this.#byName.get(name);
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

  /** Closes, and stays halted while `endMembers` runs. Any member that it spares can then read. */
  close(endMembers: () => void): void {
    this.#closed = this.#halted = true;
    this.deadLetters.close();
    endMembers();
    this.#halted = false;
  }
}
