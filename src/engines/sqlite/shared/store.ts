// A file that several brokers use as equals. Each keeps in memory what a sole owner would, and the rest
// of this folder keeps that true:
//
//   writer, lock, checkpoints  Every commit takes the lock without blocking, and first catches up.
//   feed, news, poller         What has changed, and how a broker finds out.
//   brokers, side_file         Who is alive. `leftovers` removes those that are not.
//   members, balance           Who reads what, and who should have each partition of a group.
//   ownership, standby         Handing a partition over, and following one that is read elsewhere.
//   handovers                  The stall when that takes too long.
//   holds, turns               What lone subscriptions keep in the log, and who gets scarce room.
//   drains, confirmations      How `drain`, `pause` and `seek` wait beside other brokers.
//
// `topic`, `partition`, `cursor`, `letters` and `stats` add all this to what a sole owner has.
// `read_only` and `peeking` are for the command line, which looks without changing anything.

import { RESOLVED } from "../../../base/pace.ts";
import type { Cancel } from "../../../base/queue.ts";
import type { StatedConfig } from "../../../storage/config.ts";
import type { Host, MaybePromise, PendingFilter, StoredGroup } from "../../../storage/engine.ts";
import type { LetterRef, Unsettled } from "../../../storage/entry.ts";
import type { Membership, Peers } from "../../../storage/peers.ts";
import type { Codec } from "../../codec/codec.ts";
import { type Database, isLocked } from "../database.ts";
import { openFailure } from "../open.ts";
import { SqliteStore } from "../store.ts";
import { rebalance, Shares } from "./balance.ts";
import { Brokers } from "./brokers.ts";
import { Checkpoints } from "./checkpoints.ts";
import { Confirmations } from "./confirmations.ts";
import { Drains } from "./drains.ts";
import { Feed } from "./feed.ts";
import { HandoverWatch } from "./handovers.ts";
import { LONE_IDS } from "./leftovers.ts";
import { SharedLetters } from "./letters.ts";
import { Members } from "./members.ts";
import { applyNews } from "./news.ts";
import type { Ownership } from "./ownership.ts";
import { Poller } from "./poller.ts";
import { firstInLine } from "./stats.ts";
import { SharedTopic } from "./topic.ts";
import { SharedWriter } from "./writer.ts";

/** While nothing waits for other brokers, one check in this many looks for dead ones. */
const IDLE_CHECKS = 10;

export class SharedStore extends SqliteStore implements Peers {
  declare readonly writer: SharedWriter;
  readonly peers: Peers = this;
  readonly letters: SharedLetters = new SharedLetters(this);
  readonly members: Members = new Members(this);
  readonly feed: Feed;
  readonly brokers: Brokers;
  readonly checkpoints: Checkpoints;
  /** The partitions that the next commit may have to claim or release. */
  readonly ownerships: Set<Ownership> = new Set();
  /** The topics that were evicted since the last commit, which the file does not show. */
  readonly evictions: Map<string, SharedTopic> = new Map();
  readonly #confirmations: Confirmations = new Confirmations(this);
  readonly #handovers: HandoverWatch = new HandoverWatch(this);
  readonly poller: Poller;
  readonly drains: Drains = new Drains(this.host.mirror);
  /** The topics in which dead brokers held messages. */
  readonly #freed = new Set<string>();
  /** Whether other brokers have nothing left to settle. Unset after any commit. */
  #othersDone: boolean | undefined;
  #checks = 0;
  /** How many publishes and calls wait for other brokers. */
  #waiting = 0;
  #lastLoneId = 0;
  #failing = false;
  /** Set for the last commit, and from then on. */
  #closed = false;

  constructor(db: Database, codec: Codec | undefined, host: Host) {
    super(db, codec, host);
    try {
      this.checkpoints = new Checkpoints(db);
      this.feed = new Feed(db);
      this.brokers = new Brokers(db);
      this.join();
    } catch (error) {
      this.writer.close();
      db.close();
      throw openFailure(db.path, (error as Error).cause ?? error);
    }
    this.poller = new Poller(() => this.#look(), () => this.#check());
  }

  /** Lists this broker. If another is writing, the first commit does it instead. */
  protected join(): void {
    if (this.db.tryLock(true)) this.updateBrokers();
    else this.writer.nudge();
  }

  protected createWriter(): SharedWriter {
    return new SharedWriter(this);
  }

  topic(name: string, stated: StatedConfig): SharedTopic {
    const { db } = this;
    return db.read(() => db.snapshot(() => new SharedTopic(this, name, stated)));
  }

  override saveGroup(group: StoredGroup): void {
    this.feed.tell("group", group.name);
    this.members.renew(group.name);
    super.saveGroup(group);
  }

  override deleteGroup(name: string): void {
    this.feed.tell("group", name);
    super.deleteGroup(name);
  }

  // These ids count up past deleted rows, since a broker that has yet to hear of a deletion may still
  // use the old one.

  #next(counter: string): number {
    const sql = `UPDATE counters SET ${counter} = ${counter} + 1 RETURNING ${counter}`;
    return this.db.tuples<[number]>(sql)[0]![0];
  }

  protected nextPartitionId(): number {
    return this.#next("partition");
  }

  nextGroupId(): number {
    return this.#next("consumer");
  }

  nextSequence(): number {
    return this.#next("sequence");
  }

  nextLoneId(): number {
    return -this.brokers.id * LONE_IDS - ++this.#lastLoneId;
  }

  // Catching up.

  catchUp(): void {
    const { db, feed, writer } = this;
    if (writer.busy || db.inTransaction || this.#closed) return;
    try {
      if (feed.hasNews) db.snapshot(() => this.readNews());
      this.#failing = false;
    } catch (cause) {
      if (!this.#failing && !isLocked(cause)) this.host.report(db.failure("read", cause));
      this.#failing = true;
    }
  }

  /** Inside a transaction. */
  readNews(): void {
    const changed = this.feed.read((news) => {
      if (applyNews(this, news) || this.#waiting > 0) this.poller.active();
    });
    if (!changed) return;
    this.#othersDone = undefined;
    this.#confirmations.review();
    for (const name of this.#freed) {
      (this.host.mirror.topic(name) ?? this.topic(name, { defaults: {}, own: {} })).expire();
      this.writer.nudge();
    }
    this.#freed.clear();
  }

  #look(): void {
    this.catchUp();
    try {
      this.drains.unblock();
    } catch {
      // `catchUp` reports a file that cannot be read.
    }
  }

  #check(): void {
    const { brokers, letters, writer } = this;
    // A probe costs more than a look, and a dead broker with nothing to settle holds nothing back.
    if (++this.#checks % IDLE_CHECKS === 0 || this.#awaitsOthers()) brokers.probe();
    if (brokers.needsUpdate || writer.behind) writer.nudge();
    letters.returnUnwanted();
  }

  #awaitsOthers(): boolean {
    const topics = () => this.host.mirror.topics() as SharedTopic[];
    try {
      this.#othersDone ??= this.letters.redrivenByOthers() === 0 &&
        topics().every(({ standbys }) => standbys.every(({ unread }) => unread === 0));
    } catch {
      // `catchUp` reports a file that cannot be read.
    }
    return !this.#othersDone || this.#waiting > 0;
  }

  updateBrokers(): void {
    for (const [kind, topic] of this.brokers.update(this.feed)) {
      if (kind === "progress") this.#freed.add(topic);
    }
  }

  countWaiting(change: number): void {
    this.#waiting += change;
    this.#updateAttention();
  }

  #updateAttention(): void {
    this.poller.setAttentive(this.#waiting > 0 || this.members.any);
  }

  // What each commit includes.

  beforeCommit(): void {
    const { db, feed, scheduled, ownerships, host: { mirror } } = this;
    for (const group of this.members.save()) {
      for (const { topic, number, owner, moved } of rebalance(db, group)) {
        if (moved) feed.tell("work", topic, number);
        // A new member also has to notice a free partition that its assignee fails to claim.
        if (!moved && owner !== null) continue;
        const partition = (mirror.topic(topic) as SharedTopic | undefined)?.partition(number);
        if (partition) ownerships.add(partition.ownership);
      }
    }
    const shares = new Map<number, Shares>();
    const sharesOf = (group: number) =>
      shares.get(group) ?? shares.set(group, new Shares(db, group)).get(group)!;
    for (const ownership of ownerships) ownership.beforeCommit(sharesOf);
    for (const { name } of scheduled.topics) feed.tell("schedule", name);
    if (this.#closed) this.brokers.leave().forEach((item) => feed.tell(...item));
    feed.write(scheduled.takeChange());
  }

  /** Returns what has to wait until the rest of the broker has heard of the commit. */
  committed(): () => void {
    const { db, ownerships, evictions, host: { mirror } } = this;
    const [saved, names] = [[...ownerships], [...evictions.keys()]];
    ownerships.clear();
    evictions.clear();
    this.feed.committed();
    this.members.saved();
    this.letters.conclude(true);
    this.#othersDone = undefined;
    this.poller.active();
    this.#updateAttention();
    return () => {
      if (this.#closed) return;
      for (const ownership of saved) ownership.afterCommit();
      this.#confirmations.review();
      this.#handovers.review();
      // Those that were opened again meanwhile have read rows that are now out of date.
      for (const name of names) {
        const topic = mirror.topic(name) as SharedTopic | undefined;
        if (topic) db.snapshot(() => topic.refresh());
      }
    };
  }

  // What the broker calls.

  exclusively<T>(work: () => T, synced = true): MaybePromise<T> {
    if (this.writer.staging) this.writer.commitPublishes();
    return this.writer.command(work, synced);
  }

  limitWaits(deadline: AbortSignal): void {
    deadline.addEventListener("abort", () => this.writer.lock.giveUpSoon());
  }

  membersChanged(consumer: Membership): void {
    this.members.changed(consumer);
    this.#updateAttention();
    // Later, since the member has yet to let go of its letters.
    RESOLVED.then(() => this.letters.returnUnwanted());
  }

  readElsewhere(name: string): boolean {
    const { db, brokers, consumers, members } = this;
    const id = consumers.find(name)?.id;
    if (id === undefined) return false;
    const sql = "SELECT DISTINCT owner FROM positions WHERE consumer = ? AND owner != ?";
    const owners = db.read(() => db.tuples<[number]>(sql, id, brokers.id)).map(([owner]) => owner);
    return [...members.othersIn(id), ...owners].some((broker) => brokers.isAlive(broker));
  }

  firstInLine(filter: PendingFilter, limit: number): Unsettled[] {
    return firstInLine(this, filter, limit);
  }

  confirmed(group: string): MaybePromise<void> {
    return this.#confirmations.await(group);
  }

  redrive(letters: readonly LetterRef[]): MaybePromise<number> {
    return this.writer.command(() => this.letters.redrive(letters), false);
  }

  freezeEnds(): Cancel & { known: Promise<unknown> } {
    this.catchUp();
    const { cancel } = this.drains.begin();
    const { writer } = this;
    const called = writer.hasCommands ? writer.command(() => {}, false) : undefined;
    return { cancel, known: Promise.resolve(called).catch(() => {}) };
  }

  async close(): Promise<void> {
    const { writer } = this;
    this.poller.stop();
    this.#confirmations.close();
    this.stopDelivering();
    while (writer.staging || writer.hasCommands) await writer.planned;
    try {
      await writer.command(() => this.#closed = true);
    } catch (error) {
      this.host.report(error);
    }
    this.#closed = true;
    this.#handovers.close();
    this.brokers.unlock();
    writer.close();
    this.checkpoints.close();
    this.closeFile();
  }
}
