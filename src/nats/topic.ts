import { onAbort } from "../base/abort.ts";
import { cannot } from "../base/check.ts";
import { bytesOf, encode } from "../codec/codec.ts";
import type { Entry } from "../engine/entry.ts";
import type { Follower, StartPosition } from "../engine/follower.ts";
import { type Admission, Ticket } from "../engine/line.ts";
import { changesOf, DEFAULT_CONFIG, type Stated, Topic, type TopicShape } from "../engine/topic.ts";
import type { Source } from "./feed.ts";
import { followAlone, followAsGroup } from "./follow.ts";
import { fieldsOf } from "./format.ts";
import { dropGroupsOf } from "./groups.ts";
import { Janitor, type Premises } from "./janitor.ts";
import { Outbox, type Sender } from "./outbox.ts";
import { Partition } from "./partition.ts";
import { type Shared, wakeAll } from "./shared.ts";
import { type State, TopicStream } from "./stream.ts";
import { lagOf } from "./streams.ts";
import { Turnstile } from "./turnstile.ts";

/** The server allows 64 KiB of headers, and counts them as payload. */
const MAX_FIELD_BYTES = 60_000;
const OWN_FIELD_BYTES = 256;

/** A topic that is a stream. Nothing is known of it until the first call has opened that. */
export class NatsTopic extends Topic implements Premises, Sender, Source {
  readonly shared: Shared;
  readonly stream: TopicStream;
  readonly janitor: Janitor;
  /** Empty until the stream is open. */
  partitions: readonly Partition[] = [];
  readonly #outbox: Outbox;
  readonly #turnstile = new Turnstile();
  /** The publishes that are queued at the turnstile. */
  readonly #held = new Set<Ticket>();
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
    this.#outbox = new Outbox(shared.api, this);
    this.#stated = stated;
  }

  override get provisional(): boolean {
    return this.#epoch === undefined;
  }

  override verify(): void {
    const { fault } = this.shared.api;
    if (fault) throw fault;
  }

  /** Runs `work` after the calls before it, on this handle or an earlier one, and before later ones. */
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
    return this.#outbox.busy || this.waiting > 0 && this.partitions.some((log) => log.undecided);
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
      partition.room = this.#limit - state.held(index);
      return partition;
    });
  }

  get #limit(): number {
    return this.config.capacity + this.config.retainMessages;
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
    const { api, codec } = this.shared;
    const fieldBytes = Object.values(fieldsOf(entry)).reduce((sum, { length }) => sum + length, 0);
    if (fieldBytes > MAX_FIELD_BYTES) {
      throw new RangeError(
        `${
          cannot("publish to", this.name)
        }: the key and headers take ${fieldBytes} bytes, and NATS allows ${MAX_FIELD_BYTES}`,
      );
    }
    entry.encoded = bytesOf(encode(entry, codec, api.maxPayload - fieldBytes - OWN_FIELD_BYTES));
    const ticket = new Ticket(entry, admission);
    if (!this.#opened && !this.#turnstile.busy) this.#openForPublishes();
    if (this.#turnstile.busy) this.#hold(ticket);
    else this.#offer(ticket);
    return ticket;
  }

  #openForPublishes(): void {
    this.#inTurn(() => this.#open().catch((error) => this.turnAway(() => error)));
  }

  #hold(ticket: Ticket): void {
    const { signal } = ticket.admission;
    const watch = signal &&
      onAbort(signal, () => (ticket.waiting!.cancel(), ticket.reject(signal.reason)));
    const pass = () => {
      if (ticket.waiting) ticket.waiting.cancel(), this.#offer(ticket);
    };
    const place = this.#turnstile.add(() => {
      if (this.#opened) return pass();
      // What came before it did not need the stream, or failed to open it.
      return this.#open().then(pass, (error) => this.turnAway(() => error));
    });
    this.#held.add(ticket);
    ticket.waiting = {
      cancel: () => {
        ticket.waiting = undefined;
        this.#held.delete(ticket);
        place.cancel();
        watch?.cancel();
      },
    };
  }

  #offer(ticket: Ticket): void {
    const partition = this.partitions[this.route(ticket.entry.key)]!;
    if (partition.line.size > 0 || partition.room <= 0) return this.#wait(ticket, partition, false);
    this.#outbox.add(ticket, partition);
    // Early, so that a steady publisher finds room without a pause.
    if (partition.room === Math.floor(this.#limit / 2) && partition.room > 100) {
      this.janitor.hurry();
    }
  }

  #wait(ticket: Ticket, partition: Partition, first: boolean): void {
    const { line } = partition;
    const patient = line.mayJoin(ticket.admission);
    if (!patient) partition.impatient.push(ticket);
    line.join(ticket, first);
    if (line.size === 1) {
      partition.heldBy = undefined;
      // Batches stop lingering, and a drain stops holding feeds back.
      if (this.shared.aiming > 0) wakeAll(this.shared);
      else partition.wake();
    }
    if (line.size === 1 || !patient) this.janitor.hurry();
  }

  admit(partition: Partition): void {
    for (let ticket; partition.room > 0 && (ticket = partition.line.shift());) {
      this.#outbox.add(ticket, partition);
      this.janitor.soon();
    }
    if (partition.line.size === 0) partition.impatient = [];
  }

  stored(ticket: Ticket, partition: Partition, offset: number): void {
    Object.assign(ticket.entry, {
      id: partition.ids.at(offset),
      partition: partition.index,
      offset,
    });
    this.published++;
    partition.end = Math.max(partition.end, offset + 1);
    for (const feed of partition.feeds) feed.expect(offset);
    if (this.shared.aiming > 0) partition.wake();
    this.janitor.tidy();
    ticket.resolve();
  }

  bounced(tickets: Ticket[], partition: Partition): void {
    partition.room = 0;
    for (const ticket of tickets.reverse()) this.#wait(ticket, partition, true);
    this.janitor.hurry();
  }

  probe(): Promise<unknown> {
    return this.look();
  }

  released(partition: Partition): void {
    partition.releases++;
    partition.heldBy = undefined;
    if (partition.line.size > 0) this.janitor.hurry();
    else this.janitor.tidy();
  }

  turnAway(error: () => Error): void {
    for (const ticket of [...this.#held]) {
      if (ticket.waiting) ticket.waiting.cancel(), ticket.reject(error());
    }
    for (const { line } of this.partitions) line.turnAway(error);
    this.#outbox.turnAway(error);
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
      const partitions = await Promise.all(this.partitions.map(async ({ index }) => {
        // Offsets run through the whole stream, so an empty partition's next is at least its end.
        const end = await this.stream.endOf(state!, index) ?? state!.end;
        return { start: await this.stream.startOf(state!, index) ?? end, end };
      }));
      const here = new Set([...this.followers].map(({ shared }) => shared?.name));
      const lags = new Map<string, number>();
      for (const { kind, name, info } of holders) {
        if (kind === "g" && !here.has(name)) lags.set(name, (lags.get(name) ?? 0) + lagOf(info));
      }
      const elsewhere = [...lags].map(([name, lag]) => ({ name, lag }));
      return { held: state?.info.state.messages ?? 0, partitions, elsewhere };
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
    if (this.#outbox.busy) this.#inTurn(async () => {});
  }
}
