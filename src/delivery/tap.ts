import { SETTLED } from "../base/pace.ts";
import type { Queue } from "../base/queue.ts";
import { show } from "../base/show.ts";
import type { Letter } from "../storage/entry.ts";
import type { Feed, Follower, GroupSpec } from "../storage/follower.ts";
import type { Topic } from "../storage/topic.ts";
import { Cursor } from "./cursor.ts";
import { KeyCursor } from "./key_cursor.ts";
import type { Crew, Tally } from "./lane.ts";
import { RedriveLane } from "./redrive.ts";

/** Boxed, since anything can be thrown. */
export interface Failure {
  readonly error: unknown;
}

/** A member, as a tap sees it. */
export interface Teammate {
  readonly attended: boolean;
  diagnose(): string | undefined;
  end(failure?: Failure): void;
}

/** A group, as its taps see it. */
export interface Team extends Crew {
  readonly spec: GroupSpec;
  readonly label: string;
  readonly shared: boolean;
  readonly skips: boolean;
  readonly watched: boolean;
  readonly bounded: boolean;
  readonly members: Pick<Queue<Teammate>, "size" | "values">;
  end(): void;
}

/** What one group or subscription has of one topic: a cursor per partition, and counters. */
export class Tap<G extends Team = Team> implements Follower, Tally {
  readonly group: G;
  readonly topic: Topic;
  readonly skips: boolean;
  cursors: Cursor[] = [];
  redrives: RedriveLane | undefined;
  closed = false;
  /** Entries that have left their feed and are not settled. */
  open = 0;
  inFlight = 0;
  acknowledged = 0;
  retried = 0;
  deadLettered = 0;
  skipped = 0;
  /** Letters that are not stored yet. */
  burying = 0;
  #skipsReported = 0;
  #unreadAtClose = 0;

  constructor(group: G, topic: Topic) {
    this.group = group;
    this.topic = topic;
    this.skips = group.skips;
  }

  get name(): string {
    return this.group.label;
  }

  get shared(): GroupSpec | undefined {
    return this.group.shared ? this.group.spec : undefined;
  }

  get watched(): boolean {
    return this.group.watched;
  }

  get ordered(): GroupSpec["order"] {
    return this.group.spec.order;
  }

  /** How many messages are not settled. */
  get lag(): number {
    return this.open + this.#unread;
  }

  get #unread(): number {
    if (this.closed) return this.#unreadAtClose;
    return this.cursors.reduce((sum, cursor) => sum + cursor.feed.unread, 0);
  }

  attach(feed: Feed): void {
    const Kind = this.group.spec.order === "key" ? KeyCursor : Cursor;
    const cursor = feed.reader = new Kind(this, feed, this.group.bounded ? 0 : Infinity);
    // An array that is pushed to reserves room for many, and most taps have one cursor.
    if (this.cursors.length === 0) this.cursors = [cursor];
    else this.cursors.push(cursor);
    if (feed.pending()) cursor.offer();
  }

  redrive(letter: Letter): void {
    (this.redrives ??= new RedriveLane(this)).add(letter);
  }

  /** Counts skips. Those of one burst share an event. */
  skip(count: number): void {
    const { monitor } = this.group.context;
    const pending = this.skipped > this.#skipsReported;
    this.skipped += count;
    if (pending || count === 0 || !monitor.verbose) return;
    SETTLED.then(() => {
      const count = this.skipped - this.#skipsReported;
      const { name: subscription, topic: { name: topic } } = this;
      this.#skipsReported = this.skipped;
      const description = `${show(subscription)} skipped ${count} message(s) of ${show(topic)}`;
      monitor.emit({ type: "skip", subscription, topic, count, description });
    });
  }

  diagnose(): string {
    if (this.burying > 0) return "the dead-letter store is full: redrive or remove letters";
    const members = this.group.members.values();
    if (members.length === 0) return "the group has no members: join it, or call deleteGroup";
    return members.map((member) => member.diagnose()).find(Boolean) ??
      (this.inFlight > 0
        ? "a message in hand is not acknowledged"
        : this.group.sleepers?.size
        ? "it is retrying a message that fails"
        : members.some((member) => member.attended)
        ? "it is waiting for the engine"
        : "nobody reads it");
  }

  fail(error: unknown): void {
    for (const member of this.group.members.values()) member.end({ error });
  }

  lose(what: "topic" | "group"): void {
    if (what === "group") this.group.end();
    else this.group.context.topicLost(this.topic.name);
  }

  /** Lets go of the topic. What is in hand can still be settled, but nothing comes again. */
  close(): void {
    if (this.closed) return;
    this.group.interrupt();
    this.#unreadAtClose = this.#unread;
    this.closed = true;
    this.redrives?.giveUp();
    this.group.context.office.dismiss(this);
    // After the broker has closed, stats go on showing what was left.
    if (this.group.context.closed) return;
    this.topic.unfollow(this);
    for (const cursor of this.cursors) cursor.feed.close();
  }
}
