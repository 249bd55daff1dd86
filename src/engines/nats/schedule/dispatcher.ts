// Publishes a page of a topic's due messages. Every broker that uses the topic tries at the same time.
//
// - A message is claimed only once there is room for it, so until then it can be cancelled.
// - The page's first message is claimed first and removed last. The other brokers find that claim and
//   wait, which keeps the order.
// - If a claim stays for long, its broker is taken for lost. Another searches the topic for the
//   message, and publishes it if it is not there. Both would send the same `Nats-Msg-Id`.

import { encodedEntry } from "../../../storage/entry.ts";
import { randomToken } from "../../../storage/ids.ts";
import { partitionOf } from "../../../storage/partitioner.ts";
import { PendingPublish } from "../../../storage/publish_queue.ts";
import { realNow, startRealTimer } from "../../clock/clock.ts";
import { ACK_WAIT_MS } from "../consumers.ts";
import type { Partition } from "../partition.ts";
import type { NatsEntry } from "../round.ts";
import type { NatsTopic } from "../topic.ts";
import { type Claim, msgIdOf, type ScheduledMessages, type StoredScheduled } from "./messages.ts";
import { PageSize } from "./page_size.ts";
import type { Timer } from "./timers.ts";

/** How long to wait for another broker that is at work, before looking again. */
const BUSY_MS = 50;

interface Due {
  readonly timer: Timer;
  /** Unset once it turns out to be gone. */
  message: StoredScheduled | undefined;
  /** The claim that stands, and whether this page has made it. */
  claimed?: { readonly first: Claim; readonly own: boolean } | undefined;
}

/** How many of the page's first timers are dealt with, and whether the next has no room. */
interface Result {
  readonly done: number;
  readonly full: boolean;
}

export class Dispatcher {
  readonly #topic: NatsTopic;
  readonly #token: string;
  readonly #messages: ScheduledMessages;
  /** What its claims are signed with. */
  #name: string | undefined;
  /** Another broker's claim that it waits for, since when, and the stream's newest message then. */
  #foreignClaim = { seq: 0, newest: 0, since: 0 };
  /** Every claim up to this sequence number has stood for too long, so one wait serves for all. */
  #abandonedUpTo = 0;
  #reserving = false;
  /** Withdraws the page's publishes that are not sent yet. */
  #abortPage: AbortController | undefined;
  #stopped = false;
  readonly #pageSize = new PageSize();

  constructor(topic: NatsTopic) {
    this.#topic = topic;
    this.#token = topic.stream.token;
    this.#messages = topic.context.scheduled;
  }

  /** Whether it is keeping room from other publishes. */
  get reserving(): boolean {
    return this.#reserving;
  }

  /** Gives that room up. */
  release(): void {
    if (!this.#reserving) return;
    this.#reserving = false;
    for (const partition of this.#topic.partitions) {
      partition.reserve(0);
      this.#topic.producer.admit(partition);
    }
  }

  stop(): void {
    this.#stopped = true;
    this.#abortPage?.abort();
  }

  async dispatch(timers: Timer[]): Promise<Result> {
    const [head] = timers as [Timer];
    const [message, standing] = await Promise.all([
      this.#messages.read(head),
      this.#messages.firstClaim(this.#token, head),
    ]);
    const unfinished = message && standing?.by ? standing : undefined;
    if (unfinished && !await this.#mayFinish(unfinished)) return await this.#wait();
    const length = this.#pageSize.lengthOf(timers);
    const page: Due[] = await Promise.all(
      timers.slice(0, length).map(async (timer, index) => {
        return { timer, message: index === 0 ? message : await this.#messages.read(timer) };
      }),
    );
    const fitting = await this.#findRoom(page);
    if (fitting.length === 0 || this.#stopped) return { done: 0, full: true };

    const stop = this.#abortPage = new AbortController();
    // It gives up well before another broker would take its claims over.
    const timeout = startRealTimer(ACK_WAIT_MS / 2, () => stop.abort());
    const start = realNow();
    try {
      const claimed = await this.#claim(fitting);
      if (claimed.length === 0) return await this.#wait();
      return { done: await this.#publish(claimed, stop.signal), full: false };
    } finally {
      timeout.cancel();
      this.#pageSize.adapt(realNow() - start, length < timers.length);
      this.release();
    }
  }

  async #wait(): Promise<Result> {
    this.release();
    await this.#topic.context.link.sleep(BUSY_MS);
    return { done: 0, full: false };
  }

  /** Whether a claim is left from this broker's own last try, or has stood for too long. */
  async #mayFinish({ seq, by }: Claim): Promise<boolean> {
    if (by === this.#name || seq <= this.#abandonedUpTo) return true;
    if (this.#foreignClaim.seq !== seq) {
      const newest = Math.max(seq, await this.#messages.lastSeq());
      this.#foreignClaim = { seq, newest, since: realNow() };
    }
    if (realNow() - this.#foreignClaim.since <= ACK_WAIT_MS) return false;
    this.#abandonedUpTo = this.#foreignClaim.newest;
    return true;
  }

  /** It is the same in every broker, even without a key. */
  #partitionOf({ key, uid }: StoredScheduled): Partition {
    const { partitions } = this.#topic;
    return partitions[partitionOf(key ?? uid, partitions.length)]!;
  }

  /** Returns the start of the page that there is room for. */
  async #findRoom(page: Due[]): Promise<Due[]> {
    const messages = page.flatMap(({ message }) => message ?? []);
    if (messages.length === 0) return page;
    await this.#topic.opened();
    const wanted = Map.groupBy(messages, (message) => this.#partitionOf(message));
    this.#reserving = true;
    for (const partition of this.#topic.partitions) {
      partition.reserve(wanted.get(partition)?.length ?? 0);
    }
    await this.#topic.purger.sweep(false);
    if (this.#topic.provisional) return []; // Another broker has deleted it.
    const end = page.findIndex(({ message }) => {
      const partition = message && this.#partitionOf(message);
      return partition && wanted.get(partition)!.indexOf(message) >= partition.reservedRoom;
    });
    return end < 0 ? page : page.slice(0, end);
  }

  /** Claims the messages. Returns the start of the page, up to the first that another broker has. */
  async #claim(page: Due[]): Promise<Due[]> {
    const claim = { by: this.#name ??= randomToken(), end: this.#topic.state!.end };
    const claimOne = async (due: Due) => {
      due.claimed = due.message && await this.#messages.claim(this.#token, due.timer, claim);
      if (due.claimed === undefined) due.message = undefined;
    };
    const isOthers = ({ claimed }: Due) => {
      const by = claimed?.first.by;
      return by !== undefined && by !== claim.by && claimed!.first.seq > this.#abandonedUpTo;
    };
    // One at a time, up to the first that is neither gone nor cancelled.
    let count = 0;
    for (const due of page) {
      await claimOne(due);
      if (isOthers(due)) return page.slice(0, count);
      count++;
      if (due.claimed?.first.by) break;
    }
    await Promise.all(page.slice(count).map(claimOne));
    const end = page.findIndex(isOthers);
    return end < 0 ? page : page.slice(0, end);
  }

  /** Returns how many of the page's first messages are published or gone. */
  async #publish(page: Due[], signal: AbortSignal): Promise<number> {
    const toPublish = page.filter(({ claimed }) => claimed?.first.by !== undefined);
    const published = await this.#findPublished(toPublish.filter(({ claimed }) => !claimed!.own));
    const publishes = new Map<Due, Promise<unknown>>();
    for (const due of toPublish) {
      if (!published.has(due)) publishes.set(due, this.#send(due.message!, signal));
    }
    this.release();
    const outcomes = await Promise.allSettled(page.map((due) => publishes.get(due)));
    const finished = page.filter((_, index) => outcomes[index]!.status === "fulfilled");
    const head = finished.find(({ claimed }) => claimed?.first.by);
    await Promise.all(finished.filter((due) => due !== head).map((due) => this.#remove(due)));
    if (head) await this.#remove(head);
    const failed = outcomes.findIndex(({ status }) => status === "rejected");
    if (failed < 0) return page.length;
    if (!signal.aborted) throw (outcomes[failed] as PromiseRejectedResult).reason;
    return failed;
  }

  /** Returns those of the messages that an earlier try, by any broker, has published. */
  async #findPublished(claimedBefore: Due[]): Promise<Set<Due>> {
    if (claimedBefore.length === 0) return new Set();
    this.#topic.keys.records.searchAgain();
    const ends = claimedBefore.map(({ claimed }) => claimed!.first.end!);
    const ids = await this.#topic.stream.idsFrom(Math.min(...ends));
    // Second, since one that has been purged from the topic has left the schedule before that.
    const stored = await Promise.all(claimedBefore.map(({ timer }) => this.#messages.read(timer)));
    return new Set(claimedBefore.filter((_, i) => !stored[i] || ids.has(msgIdOf(stored[i]))));
  }

  #send(message: StoredScheduled, signal: AbortSignal): Promise<unknown> {
    const entry: NatsEntry = encodedEntry(this.#topic.name, message, message.data);
    if (message.keyHash === undefined) entry.msgId = msgIdOf(message);
    else entry.keyHash = message.keyHash;
    const publish = new PendingPublish(entry, { signal, ignoresMaxWaiting: true });
    this.#topic.producer.outbox.add(publish, this.#partitionOf(message));
    return publish.promise;
  }

  #remove({ timer, claimed }: Due): Promise<void> {
    if (claimed === undefined) return this.#messages.removeStrayTimer(this.#token, timer);
    // The rest of a cancelled one is for its canceller, which may have yet to see that it has won.
    if (!claimed.first.by) return this.#messages.timers.remove(this.#token, timer);
    return this.#messages.remove(this.#token, timer, claimed.first);
  }
}
