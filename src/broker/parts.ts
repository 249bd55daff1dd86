import { overlay } from "../base/rules.ts";
import type { Context } from "../delivery/context.ts";
import { Monitor } from "../delivery/monitor.ts";
import { DeadLetterOffice, type OfficeOptions } from "../delivery/office.ts";
import { OPEN, type Store } from "../storage/engine.ts";
import type { Host } from "../storage/host.ts";
import { openMemory } from "../engines/memory/store.ts";
import { Groups } from "./groups.ts";
import { Publisher } from "./publisher.ts";
import { Subscriptions } from "./subscriptions.ts";
import { Topics } from "./topics.ts";
import type { BrokerOptions } from "./types.ts";

const DEFAULT_DEAD_LETTERS: OfficeOptions = { capacity: 10_000, overflow: "wait" };

/** What a broker is made of. */
export interface Parts {
  readonly host: Host;
  readonly store: Store;
  readonly context: Context;
  readonly topics: Topics;
  readonly groups: Groups;
  readonly publisher: Publisher;
  readonly subscriptions: Subscriptions;
}

/** Opens the engine and wires everything to it. */
export function assemble(options: BrokerOptions): Parts {
  const monitor = new Monitor(options.onEvent, options.stallTimeout ?? 5000);
  const host: Host = {
    watch: (wait) => monitor.watch(wait),
    report: (error) => monitor.report(error),
    reads: (subscription, topic) => groups.reads(subscription, topic),
    redrive(letter): boolean {
      const tap = groups.findTap(letter.subscription, letter.entry.topic);
      return tap !== undefined && context.office.redrive(letter, tap);
    },
  };
  const store = (options.engine?.[OPEN] ?? openMemory)(host);
  const topics = new Topics(store, options);
  const groups = new Groups(store, topics);
  const limits = overlay(DEFAULT_DEAD_LETTERS, options.deadLetters as Partial<OfficeOptions>);
  const context: Context = {
    monitor,
    office: new DeadLetterOffice(store.letters, limits, monitor),
    closeTimeout: options.closeTimeout ?? Infinity,
    draining: 0,
    halted: false,
    closed: false,
    topicLost(name): void {
      const slot = topics.find(name);
      if (slot === undefined) return;
      groups.dropTopic(slot);
      slot.topic.forget?.();
    },
  };
  try {
    groups.restore(context);
  } catch (error) {
    store.close?.();
    throw error;
  }
  const subscriptions = new Subscriptions(context, store, topics, groups);
  return { host, store, context, topics, groups, publisher: new Publisher(topics), subscriptions };
}
