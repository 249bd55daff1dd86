// Which groups this broker reads one partition for. A row of `positions` has an `assignee`, which
// should read it, and an `owner`, which does.
//
// Invariants:
// - This broker has a `SharedCursor` while it is the owner, and otherwise a `Standby`. They are
//   swapped just after the commit that claims or releases the partition.
// - Only the assignee claims a partition, and only while it has no owner.
// - An owner that is not the assignee hands nothing more over, and releases the partition once it has
//   nothing in hand. Only its death, or a seek, takes it away before that.
// - An assignee that leaves a free partition's backlog unclaimed is passed over. So a frozen broker
//   keeps what it has, and gets no more.

import type { Cancel } from "../../../base/queue.ts";
import type { LocalCursor } from "../../../log/cursor.ts";
import type { Subscriber } from "../../../storage/engine.ts";
import type { StoredConsumer } from "../consumers.ts";
import { loadPlace, type PlaceWriter, type Position } from "../place.ts";
import type { Shares } from "./balance.ts";
import { SharedCursor } from "./cursor.ts";
import type { SharedPartition } from "./partition.ts";
import { Standby, type StandbyPlace } from "./standby.ts";

interface Row extends StandbyPlace {
  readonly owner: number | null;
  readonly assignee: number | null;
}

type GroupRow = Row & { readonly consumer: number };
type Released = Pick<PlaceWriter, "consumer" | "reachAtStop">;

const SELECT = `SELECT consumer, frontier, frontier - gaps AS progress, owner, assignee
  FROM positions WHERE partition = ?`;
const WHERE = "WHERE partition = ? AND consumer = ?";
const AT_START: StandbyPlace = { frontier: 0, progress: 0 };
/** How long an assignee has to claim a partition. Being passed over by mistake costs it little. */
const CLAIM_MS = 400;

export class Ownership {
  readonly #log: SharedPartition;
  /** The cursors whose partition is to be released. */
  readonly #stopped = new Map<SharedCursor, Cancel>();
  /** Those that the commit under way claims or releases it for. */
  #changing: LocalCursor[] = [];
  /** The groups for which another broker is expected to claim it. */
  readonly #expected = new Set<StoredConsumer>();
  /** Whether an assignee has yet to claim it, which matters only once there is a backlog. */
  #unclaimed = false;

  constructor(log: SharedPartition) {
    this.#log = log;
  }

  get #me(): number {
    return this.#log.topic.store.brokers.id;
  }

  /** The cursors that hand nothing more over, and wait for what they have in hand. */
  get leaving(): SharedCursor[] {
    return [...this.#stopped.keys()];
  }

  /** Each cursor of a group, with its group and its row. */
  *#places(): Iterable<[Standby | SharedCursor, StoredConsumer, Row | undefined]> {
    const log = this.#log;
    // A broker that is closing keeps its cursors on a topic that another has deleted.
    if (!log.exists) return;
    const { db } = log.topic.store;
    let rows: Map<number, Row> | undefined;
    for (const cursor of log.cursors() as (Standby | SharedCursor)[]) {
      const group = cursor instanceof Standby ? cursor.group : cursor.place.consumer;
      if (!group?.reads(log.topic.name)) continue;
      rows ??= new Map(db.all<GroupRow>(SELECT, log.id).map((row) => [row.consumer, row]));
      yield [cursor, group, rows.get(group.id)];
    }
  }

  standby(subscriber: Subscriber, group: StoredConsumer | undefined): Standby {
    const log = this.#log;
    const { db } = log.topic.store;
    if (group === undefined || !log.stored) return new Standby(log, subscriber, group, AT_START);
    const row = db.read(() => db.get<Row>(`${SELECT} AND consumer = ?`, log.id, group.id));
    if (row === undefined || row.assignee === this.#me) this.plan();
    else this.#expectClaim(subscriber, group, row);
    return new Standby(log, subscriber, group, row ?? AT_START);
  }

  /** Has the next commit call `beforeCommit`. */
  plan(): void {
    this.#log.topic.store.ownerships.add(this);
    this.#log.topic.store.writer.nudge();
  }

  /** Another broker has changed the rows. */
  follow(): void {
    for (const [cursor, group, row] of this.#places()) {
      if (cursor instanceof Standby) {
        cursor.follow(row ?? AT_START);
        cursor.wake();
        if (row === undefined || (row.assignee === this.#me && row.owner === null)) this.plan();
        else this.#expectClaim(cursor.subscriber, group, row);
      } else if (cursor.place.isNew) {
        continue;
      } else if (row?.owner !== this.#me) {
        this.#log.topic.reconnect(cursor.subscriber);
      } else if (this.#heed(cursor, row.assignee)) {
        this.plan();
      }
    }
  }

  #expectClaim(subscriber: Subscriber, group: StoredConsumer, row: Row): void {
    const { owner, assignee } = row;
    if (owner !== null || assignee === null || assignee === this.#me) return;
    if (this.#expected.has(group) || !subscriber.hasMembers) return;
    // An assignee that has evicted the topic has no reason to claim it before there is a backlog.
    if (row.progress >= this.#log.end) {
      this.#unclaimed = true;
      return;
    }
    const { id, topic: { store: { db, members, poller, writer } } } = this.#log;
    const save = () => {
      const row = db.get<Row>(`${SELECT} AND consumer = ?`, id, group.id);
      if (row?.owner !== null || !group.stored || !subscriber.hasMembers) return;
      const late = row.assignee === assignee && row.progress < this.#log.end;
      if (late) members.passOver(assignee, group.id, group.stored.name);
      else this.#expectClaim(subscriber, group, row);
    };
    this.#expected.add(group);
    poller.after(CLAIM_MS, () => {
      this.#expected.delete(group);
      writer.later(save);
    });
  }

  /** This broker has published. */
  grown(): void {
    if (this.#unclaimed) this.plan();
    this.#unclaimed = false;
  }

  /** Returns whether the partition has to be released. */
  #heed(cursor: SharedCursor, assignee: number | null): boolean {
    const stopped = this.#stopped;
    if (assignee === this.#me) {
      stopped.get(cursor)?.cancel();
      stopped.delete(cursor);
    } else if (!stopped.has(cursor)) {
      stopped.set(cursor, cursor.subscriber.stop(cursor));
    }
    return assignee !== this.#me;
  }

  /** Gives new rows an assignee, and claims or releases the partition, at the end of a commit. */
  beforeCommit(sharesOf: (group: number) => Shares): void {
    const log = this.#log;
    const { name, store: { db, feed } } = log.topic;
    const me = this.#me;
    this.#changing = [];
    for (const [cursor, group, row] of this.#places()) {
      const key = [log.id, group.id];
      if (row === undefined) {
        const sql =
          "INSERT INTO positions (partition, consumer, frontier, reach) VALUES (?, ?, ?, 0)";
        db.run(sql, ...key, cursor.hold);
      }
      let assignee = row?.assignee ?? null;
      if (assignee === null) {
        assignee = sharesOf(group.id).poorest(name);
        if (assignee !== null) sharesOf(group.id).move(log.id, null, assignee);
      }
      if (row === undefined || assignee !== row.assignee) feed.tell("work", name, log.index);
      if (cursor instanceof Standby) {
        const owner = row?.owner ?? null;
        const { hold: frontier, progress } = cursor;
        this.#expectClaim(cursor.subscriber, group, { frontier, progress, owner, assignee });
        if (assignee !== me || (owner ?? me) !== me) continue;
        db.run(`UPDATE positions SET owner = ? ${WHERE}`, me, ...key);
      } else {
        if (!this.#heed(cursor, assignee) || this.#hasInHand(cursor)) continue;
        this.#release(cursor.place);
      }
      this.#changing.push(cursor);
    }
  }

  /** A letter that is being redriven has no place in the partition, and does not count. */
  #hasInHand({ subscriber }: SharedCursor): boolean {
    const { index, topic: { host } } = this.#log;
    const entries = host.mirror.inHand().get(subscriber) ?? [];
    return entries.some(({ partition, letter }) => partition === index && !letter);
  }

  #release({ consumer, reachAtStop }: Released): void {
    const { id, index, topic: { name, store: { db, feed } } } = this.#log;
    const sql =
      `UPDATE positions SET owner = NULL, reach = ? ${WHERE} AND owner = ? RETURNING assignee`;
    const row = db.get<Pick<Row, "assignee">>(sql, reachAtStop, id, consumer.id, this.#me);
    if (row) feed.tell(row.assignee === this.#me ? "progress" : "work", name, index);
  }

  /** The commit has gone through. */
  afterCommit(): void {
    const log = this.#log;
    for (const old of this.#changing.splice(0)) {
      if (!log.cursors().includes(old)) continue;
      const { subscriber } = old;
      const cursor = old instanceof SharedCursor ? this.#stepBack(old) : this.#takeOver(old);
      if (cursor === undefined) continue;
      log.add(cursor);
      old.close();
      subscriber.attach(cursor, old);
    }
    if (!log.exists) this.#stopped.clear();
    // The verdict on what is in hand will lead to a commit.
    if (this.#stopped.size > 0) log.topic.store.ownerships.add(this);
  }

  #stepBack({ subscriber, place }: SharedCursor): Standby {
    place.abandon();
    return this.standby(subscriber, place.consumer);
  }

  #takeOver(standby: LocalCursor): SharedCursor | undefined {
    const log = this.#log;
    const { subscriber, group } = standby as Standby;
    try {
      const place = log.topic.store.db.read(() => loadPlace(log, group!.id));
      return new SharedCursor(log, subscriber, group!, place);
    } catch (error) {
      subscriber.fail(error);
      // Its members are gone, so another broker can try.
      this.#planRelease({ consumer: group!, reachAtStop: 0 });
    }
  }

  /** The topic is evicted or left out, or the partition is no longer this broker's. */
  closed(cursor: SharedCursor): void {
    this.#stopped.delete(cursor);
    if (!cursor.place.abandoned) this.#planRelease(cursor.place);
  }

  #planRelease(place: Released): void {
    this.#log.topic.store.writer.later(() => this.#release(place));
  }

  /** Returns `false`, and writes nothing, if the partition has been taken from this broker. */
  savePosition(place: PlaceWriter, { frontier, gaps, reach }: Position): boolean {
    const { id, index, topic: { name, store: { db, feed, ownerships } } } = this.#log;
    const values = [frontier, gaps, reach, id, place.consumer.id, this.#me];
    feed.tell(place.isNew ? "work" : "progress", name, index);
    if (place.isNew) ownerships.add(this);
    const sql = place.isNew
      ? `REPLACE INTO positions (frontier, gaps, reach, partition, consumer, owner)
        VALUES (?, ?, ?, ?, ?, ?)`
      : `UPDATE positions SET frontier = ?, gaps = ?, reach = ? ${WHERE} AND owner = ?`;
    return db.run(sql, ...values) > 0;
  }
}
