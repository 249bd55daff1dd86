import { sharedSymbol } from "../base/copies.ts";
import { nextTurn } from "../base/pace.ts";
import { overlay } from "../base/rules.ts";
import { Context } from "../delivery/context.ts";
import { type DeadLetterLimits, DeadLetterQueue } from "../delivery/dead_letter_queue.ts";
import { Monitor } from "../delivery/monitor.ts";
import { Stalls } from "../delivery/stalls.ts";
import { type Observer, START } from "../delivery/telemetry.ts";
import { openMemory } from "../engines/memory/store.ts";
import { type Host, OPEN, type Store } from "../storage/engine.ts";
import { namesOf } from "../storage/selector.ts";
import { Consumers } from "./consumers.ts";
import { Expiry } from "./expiry.ts";
import { createMirror } from "./mirror.ts";
import { Publisher } from "./publisher.ts";
import { collectBacklogs } from "./stats.ts";
import { Subscriptions } from "./subscribe.ts";
import { Timetable } from "./timetable.ts";
import { OpenTopics } from "./topics.ts";
import type { BrokerOptions } from "./types.ts";

const DEFAULT_DEAD_LETTERS: DeadLetterLimits = { capacity: 10_000, overflow: "wait" };

/** The key under which a broker shows its parts to the command line. */
export const PARTS: unique symbol = sharedSymbol("parts") as never;

/** What a broker is made of. */
export interface Parts {
  readonly store: Store;
  readonly context: Context;
  readonly topics: OpenTopics;
  readonly timetable: Timetable;
  readonly consumers: Consumers;
  readonly publisher: Publisher;
  readonly subscriptions: Subscriptions;
  readonly observer: Observer | undefined;
}

/** Opens the engine and wires everything to it. */
export function assemble(options: BrokerOptions): Parts {
  const monitor = new Monitor(options.onEvent);
  const stalls = new Stalls(monitor, options.stallTimeout ?? 5000);
  const timetable = new Timetable();
  const host: Host = {
    maxScheduled: options.maxScheduled ?? 1_000_000,
    mirror: createMirror(() => parts),
    nextDue(topic, at): void {
      // An `unschedule` gets here too, and must not have the schedule taken up.
      const handle = topics.find(topic.name);
      timetable.set(topic, handle?.topic === topic && handle.used ? at : Infinity);
    },
    nextTurn,
    watch: (wait) => stalls.watch(wait),
    report: (error) => monitor.report(error),
    delivering: () => [...context.members].some((member) => member.open.length > 0),
    expire: () => expiry.plan(),
    ageOf: (stored) => topics.ageOf(stored),
    clones: (topic) => topics.clones(topic),
    reads: (subscription, topic) => consumers.reads(subscription, topic),
    redrive: (letter) => consumers.redrive(letter),
    redriving: (letter) => context.deadLetters.isRedriving(letter),
  };
  const store = (options.engine?.[OPEN] ?? openMemory)(host);
  const limits = overlay(DEFAULT_DEAD_LETTERS, options.deadLetters as Partial<DeadLetterLimits>);
  const context: Context = new Context({
    monitor,
    stalls,
    deadLetters: new DeadLetterQueue(store, limits, monitor, stalls),
    store,
    closeTimeout: options.closeTimeout ?? Infinity,
    onConsumerEnded: (consumer) => consumers.stopSeeking(consumer),
    onMembersChanged(consumer): void {
      timetable.membersChanged(consumer);
      store.peers?.membersChanged(consumer);
    },
    onReadersChanged: (topic) => timetable.readersChanged(topic),
    onTopicDeleted(name): void {
      const handle = topics.find(name);
      if (handle === undefined) return;
      consumers.dropTopic(handle);
      handle.topic.forget();
    },
    onTopicLeftOut(group, topic): void {
      for (const member of group.members) member.keepTopics();
      consumers.setTopics(group, namesOf(group.topics).filter((name) => name !== topic));
    },
  });
  const topics: OpenTopics = new OpenTopics(
    store,
    timetable,
    options,
    (topic) => {
      consumers.topicOpened(topic);
      expiry.plan();
    },
  );
  const expiry: Expiry = new Expiry(context, topics);
  const consumers: Consumers = new Consumers(context, store, topics);
  const publisher = new Publisher(topics, store.peers);
  const observer = options.telemetry?.[START]({
    report: host.report,
    deadLetters: () => context.deadLetters.count(),
    backlogs: () => collectBacklogs(parts),
  });
  const subscriptions = new Subscriptions(context, topics, consumers, observer);
  const parts: Parts = {
    store,
    context,
    topics,
    timetable,
    consumers,
    publisher,
    subscriptions,
    observer,
  };
  try {
    consumers.restore();
  } catch (error) {
    observer?.close();
    context.close();
    store.close();
    throw error;
  }
  return parts;
}
