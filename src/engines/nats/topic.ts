import { cannot } from "../../base/check.ts";
import type { Entry } from "../../storage/entry.ts";
import type { Follower, StartPosition } from "../../storage/follower.ts";
import { type Admission, Ticket } from "../../storage/line.ts";
import {
  changesOf,
  DEFAULT_CONFIG,
  type Stated,
  Topic,
  type TopicShape,
} from "../../storage/topic.ts";
import type { Source } from "./feed.ts";
import { followAlone, followAsGroup } from "./follow.ts";
import { bodyOf } from "./format.ts";
import { dropGroupsOf } from "./groups.ts";
import { type Destination, Intake } from "./intake.ts";
import { Janitor, type Premises } from "./janitor.ts";
import { Partition } from "./partition.ts";
import { shapeOf } from "./shape.ts";
import type { Shared } from "./shared.ts";
import { type State, TopicStream } from "./stream.ts";
import { Turnstile } from "./turnstile.ts";

/** A topic that is a stream. Nothing is known of it until the first call has opened that. */
export class NatsTopic extends Topic implements Destination, Premises, Source {
  readonly shared: Shared;
  readonly stream: TopicStream;
  readonly janitor: Janitor;
  /** Empty until the stream is open. */
  partitions: readonly Partition[] = [];
  readonly intake: Intake;
  readonly #turnstile = new Turnstile();
  #stated: Stated;
  /** Whether those have been applied. Stats read a topic without doing so. */
  #opened = false;
  #epoch: string | undefined;
  #change: PromiseWithResolvers<void> | undefined;

  constructor(shared: Shared, name: string, stated: Stated) {
    super(name, { ...DEFAULT_CONFIG, ...changesOf(stated) }, shared.host);
    this.shared = shared;
    this.stream = new TopicStream(shared, name);
    this.janitor = new Janitor(shared, this);
    this.intake = new Intake(this);
    this.#stated = stated;
  }

  override get provisional(): boolean {
    return this.#epoch === undefined;
  }

  override verify(): void {
    const { fault } = this.shared.api;
    if (fault) throw fault;
  }

  /** Runs `work` in the order of calls, counting those on an earlier handle of the topic. */
  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    if (!this.janitor.stopped) this.shared.topics.add(this);
    return this.shared.chores.inOrder(
      `topic ${this.name}`,
      (earlier) =>
        new Promise<T>((resolve, reject) => {
          this.#turnstile.add(async () => {
            await earlier;
            for (const passed of this.partitions.map((partition) => partition.checkpoint())) {
              while (!passed()) await this.#nextChange();
            }
            await work().then(resolve, reject);
            this.changed();
          });
        }),
    );
  }

  get #sending(): boolean {
    return this.intake.outbox.busy ||
      this.waiting > 0 && this.partitions.some((log) => log.undecided);
  }

  #nextChange(): Promise<void> {
    return (this.#change ??= Promise.withResolvers()).promise;
  }

  changed(): void {
    this.#change?.resolve();
    this.#change = undefined;
  }

  settling(): Promise<unknown> | undefined {
    return this.shared.chores.latest(`topic ${this.name}`) ??
      (this.#sending ? this.#nextChange() : undefined);
  }

  /** Opens the stream, creating it or giving it the stated options if need be. */
  async #open(stated = this.#stated): Promise<void> {
    const state = (await this.stream.look(changesOf(stated)))!;
    const changes = changesOf(stated, state.limits);
    const conflict = this.conflictWith(changes, state.limits.partitions);
    if (conflict) throw conflict;
    this.#adopt(await this.stream.update(state, changes));
    this.config = { ...this.config, clone: changes.clone ?? false };
    this.#stated = stated;
    this.#opened = true;
  }

  #adopt(state: State): void {
    this.config = { ...this.config, ...state.limits };
    if (state.epoch === this.#epoch) return;
    if (this.#epoch !== undefined) this.#lose();
    this.#epoch = state.epoch;
    this.partitions = Array.from({ length: state.limits.partitions }, (_, index) => {
      const partition = new Partition(this, index, this.stream.subject(index), state.epoch);
      partition.room = this.config.capacity + this.config.retainMessages - state.held(index);
      return partition;
    });
  }

  async look(): Promise<State | undefined> {
    const state = await this.stream.look();
    if (state && (this.#epoch === undefined || state.epoch === this.#epoch)) {
      return this.#adopt(state), state;
    }
    if (this.#epoch !== undefined) this.#lose();
  }

  /** Another broker has deleted the stream. */
  #lose(): void {
    this.turnAway(() => new Error(`${cannot("publish to", this.name)}: the topic was deleted`));
    this.partitions = [];
    this.#epoch = undefined;
    this.#opened = false;
    for (const follower of [...this.followers]) follower.lose("topic");
  }

  append(entry: Entry, admission: Admission): Ticket {
    entry.encoded = bodyOf(entry, this.shared.codec, this.shared.api.maxPayload);
    const ticket = new Ticket(entry, admission);
    const offer = () => this.intake.offer(ticket, this.partitions[this.route(entry.key)]!);
    if (this.#opened && !this.#turnstile.busy) return offer(), ticket;
    const fail = (error: Error) => this.turnAway(() => error);
    const pass = () => {
      if (ticket.waiting) ticket.waiting.cancel(), offer();
    };
    if (!this.#turnstile.busy) this.#inTurn(() => this.#open().catch(fail));
    // What came before it may not have needed the stream, or may have failed to open it.
    this.#turnstile.hold(ticket, () => this.#opened ? pass() : this.#open().then(pass, fail));
    return ticket;
  }

  released(partition: Partition): void {
    partition.releases++;
    partition.full = false;
    if (partition.line.size > 0) this.janitor.hurry();
    else this.janitor.tidy();
  }

  turnAway(error: () => Error): void {
    this.#turnstile.turnAway(error);
    for (const { line } of this.partitions) line.turnAway(error);
    this.intake.outbox.turnAway(error);
    this.changed();
  }

  protected connect(follower: Follower, from: StartPosition): Promise<void> {
    const follow = (earlier?: Promise<unknown>) =>
      this.#inTurn(async () => {
        await earlier;
        if (!this.followers.has(follower)) return;
        if (!this.#opened) await this.#open();
        await (follower.shared ? followAsGroup : followAlone)(this, follower, from);
      });
    return follower.shared
      ? this.shared.chores.inOrder(`group ${follower.shared.name}`, follow)
      : follow();
  }

  configure(stated: Stated): Promise<void> {
    return this.#inTurn(async () => {
      await this.#open(stated);
      await this.janitor.sweep();
    });
  }

  override async ends(patient: boolean): Promise<number[]> {
    const waiting = () => this.partitions.map(({ line }) => line.newest);
    const [ends, newest] = await this.#inTurn(async () => [await this.#ends(), waiting()] as const);
    if (!patient || !newest.some(Boolean)) return ends;
    await Promise.allSettled(newest.map((ticket) => ticket?.promise));
    return await this.#inTurn(() => this.#ends());
  }

  async #ends(): Promise<number[]> {
    const state = await this.look();
    return await Promise.all(this.partitions.map(async (partition) => {
      const end = await this.stream.endOf(state!, partition.index) ?? 0;
      return partition.end = Math.max(partition.end, end);
    }));
  }

  describe(): Promise<TopicShape> {
    return this.#inTurn(async () => {
      if (this.provisional) await this.look();
      const holders = await this.janitor.sweep();
      const state = await this.look();
      return state
        ? shapeOf(this.stream, state, holders, this.followers)
        : { held: 0, partitions: [] };
    });
  }

  delete(): Promise<void> {
    this.forget();
    return this.#inTurn(async () => {
      if (await this.stream.look() === undefined) return;
      await dropGroupsOf(this.shared, this.stream);
      await this.stream.delete();
    });
  }

  /** Stops all work on it, once what is in flight is through. */
  override forget(): void {
    this.janitor.stop();
    this.shared.topics.delete(this);
    for (const { feeds } of this.partitions) for (const feed of [...feeds]) feed.close();
    if (this.intake.outbox.busy) this.#inTurn(async () => {});
  }
}
