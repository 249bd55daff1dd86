import { RESOLVED } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { itemsOf, sizeOf, type SmallSet, withItem, withoutItem } from "../base/small_set.ts";
import { CASE, PENDING, type Selectable } from "../channel/case.ts";
import { select } from "../channel/select.ts";
import type {
  GroupSpec,
  MaybePromise,
  StartPosition,
  StoredGroup,
  Topic,
} from "../storage/engine.ts";
import { Assignment } from "./assignment.ts";
import { Backoffs } from "./backoffs.ts";
import type { Context } from "./context.ts";
import type { Lane } from "./lane.ts";
import type { Failure, Member } from "./member.ts";
import { Message } from "./message.ts";
import type { PartitionReader } from "./partition_reader.ts";
import { ReadyChannel } from "./ready_channel.ts";

/** A `"group"` outlives its members. The others have one member, and end with it. */
export type ConsumerKind = "group" | "lone" | "lone, skipping" | "lone, peeking";

/** A group or a lone subscription: a position in some topics, and the members that share it. */
export class Consumer implements StoredGroup {
  declare readonly context: Context;
  readonly name: string;
  readonly ready: ReadyChannel = new ReadyChannel();
  readonly #kind: ConsumerKind;
  #topics: GroupSpec["topics"];
  #order: GroupSpec["order"];
  #members: SmallSet<Member>;
  /** For a group, how many members go by each name. */
  readonly #memberNames: Map<string, number> | undefined;
  /** How many members have no `until`, and so want every message. */
  #unbounded = 0;
  #assignments: SmallSet<Assignment>;
  #partitions = 0;
  #lingering: SmallSet<Lane>;
  #backoffs: Backoffs | undefined;
  #watchers: SmallSet<() => void>;
  #drains = 0;
  /** Being paused counts as one. */
  #suspensions = 0;
  #pause: Cancel | undefined;
  #registering: Promise<unknown> | undefined;
  #ended = false;

  constructor(context: Context, { name, topics, order }: GroupSpec, kind: ConsumerKind) {
    this.context = context;
    this.name = name;
    this.#topics = topics;
    this.#order = order;
    this.#kind = kind;
    this.#memberNames = this.grouped ? new Map() : undefined;
  }

  get topics(): GroupSpec["topics"] {
    return this.#topics;
  }

  get order(): GroupSpec["order"] {
    return this.#order;
  }

  get grouped(): boolean {
    return this.#kind === "group";
  }

  get skips(): boolean {
    return this.#kind === "lone, skipping" || this.peeks;
  }

  /** Whether it only looks, as `tail` does: it runs no schedule, and is given bytes it cannot decode. */
  get peeks(): boolean {
    return this.#kind === "lone, peeking";
  }

  /** What stats and stalls call it: the name that all its members share, or else its own. */
  get label(): string {
    return this.#memberNames?.size === 1 ? [...this.#memberNames.keys()][0]! : this.name;
  }

  /** Ends the members and discards the position. */
  end(failure?: Failure): void {
    if (this.#ended) return;
    this.#ended = true;
    for (const assignment of this.assignments) assignment.close();
    for (const member of this.members) {
      if (failure) member.end(failure);
      else member.stop();
    }
    this.endSleeps();
    this.context.releaseName(this.name, this);
    this.context.onConsumerEnded(this);
    this.changed();
  }

  /** Whether `member` gets no messages for now. Every delivery asks this first. */
  isPausedFor(member: Member): boolean {
    return this.#suspensions !== 0 || (this.context.halted === true && member.attended);
  }

  /** Pauses all members until cancelled, which has to be done once. */
  suspend(): Cancel {
    this.#suspensions++;
    const resume = () => {
      if (--this.#suspensions > 0) return;
      for (const member of this.members) member.wake();
    };
    // Later, since a lane is half way through a verdict when the engine hears of it.
    return { cancel: () => RESOLVED.then(resume) };
  }

  /** Whether a user has paused it. */
  get paused(): boolean {
    return this.#pause !== undefined;
  }

  setPaused(paused: boolean): void {
    if (paused === this.paused) return;
    this.#pause?.cancel();
    this.#pause = paused ? this.suspend() : undefined;
    this.changed();
  }

  /** Whether a lane may go straight to its next message, with no one else to serve or to tell. */
  get uncontended(): boolean {
    return this.ready.unused && this.#watchers === undefined;
  }

  // Topics.

  get assignments(): Assignment[] {
    return itemsOf(this.#assignments);
  }

  /** The number of partitions in all its topics. */
  get partitions(): number {
    return this.#partitions;
  }

  get lag(): number {
    return this.assignments.reduce((sum, assignment) => sum + assignment.lag, 0);
  }

  /** Resolves once the engine has registered it on its first topics, if that takes time. */
  get registering(): Promise<unknown> | undefined {
    return this.#registering;
  }

  /** Starts to read the topics that it names. */
  start(topics: readonly Topic[], from: StartPosition): void {
    const pending = topics.flatMap((topic) => this.assign(topic, from, true) ?? []);
    if (pending.length > 0) this.#registering = Promise.all(pending);
  }

  setTopics(topics: GroupSpec["topics"]): void {
    this.#topics = topics;
  }

  /** It must be `unused`. */
  setOrder(order: GroupSpec["order"]): void {
    this.#order = order;
    this.#backoffs = undefined;
    this.ready.clear();
    for (const assignment of this.assignments) assignment.restart();
  }

  /** `named` is whether it asks for this very topic, rather than for a pattern. */
  assign(topic: Topic, from: StartPosition, named: boolean): MaybePromise<void> {
    const assignment = new Assignment(this, topic);
    // Shared storage may have another count, which is known once it has answered.
    const guess = topic.config.partitions;
    this.#assignments = withItem(this.#assignments, assignment);
    this.countPartitions(guess);
    const registering = topic.subscribe(assignment, from, named);
    this.context.onReadersChanged(topic);
    return registering?.then(() => this.countPartitions(topic.config.partitions - guess));
  }

  unassign(assignment: Assignment): void {
    assignment.close();
    this.#assignments = withoutItem(this.#assignments, assignment);
    this.context.onReadersChanged(assignment.topic);
    this.#partitions -= assignment.topic.config.partitions;
    if (assignment.lag > 0) this.endSleeps(); // Closing does not reach the lanes of keys.
    this.changed();
  }

  /** Has `successor` read in place of `old`, once `connect` has given it to the engine. */
  replace(old: Assignment, successor: Assignment, connect: () => void): void {
    const suspension = this.suspend();
    const inHand = [...this.context.members].filter(({ consumer }) => consumer === this)
      .flatMap((member) => member.open.map((message) => ({ member, message })))
      .filter(({ message }) => Message.laneOf(message)!.assignment === old);
    this.#assignments = withoutItem(withItem(this.#assignments, successor), old);
    connect(); // First, or the log would let go of what the successor is to read.
    old.close();
    this.endSleeps();
    for (const { member, message } of inHand) {
      Message.laneOf(message)?.withdraw(message);
      member.stopAwaiting(message);
    }
    suspension.cancel();
    this.changed();
    // Later, since abort listeners are user code, and the group may be moving on other topics too.
    const reason = new DOMException(`${show(this.name)} was moved by seek`, "AbortError");
    RESOLVED.then(() => inHand.forEach(({ message }) => Message.abort(message, reason)));
  }

  countPartitions(change: number): void {
    this.#partitions += change;
    for (const member of this.members) member.partitionsChanged();
  }

  // Members.

  get members(): Member[] {
    return itemsOf(this.#members);
  }

  get memberCount(): number {
    return sizeOf(this.#members);
  }

  get hasMembers(): boolean {
    return this.#members !== undefined;
  }

  /** Whether any member reads `topic`. It copies no list, since each that joins may ask. */
  reads(topic: string): boolean {
    const members = this.#members;
    for (const member of members instanceof Set ? members : itemsOf(members)) {
      if (member.reads(topic)) return true;
    }
    return false;
  }

  /** Whether it has no members, and nothing that one had is still to be settled. */
  get unused(): boolean {
    return !this.hasMembers && !this.assignments.some(({ busy }) => busy);
  }

  /** Whether every member ends at a barrier, so that nothing past those is to be read. */
  get bounded(): boolean {
    return this.hasMembers && this.#unbounded === 0;
  }

  join(member: Member): void {
    this.#members = withItem(this.#members, member);
    this.#memberNames?.set(member.name, (this.#memberNames.get(member.name) ?? 0) + 1);
    if (!member.bounded) this.#unbounded++;
    if (this.memberCount === 1) this.#backoffs?.run(true);
    // Limits are set or lifted only by a bounded member, or by the first that is not.
    if (member.bounded || this.#unbounded === 1) this.#setLimits();
    this.context.onMembersChanged(this);
  }

  leave(member: Member): void {
    this.#members = withoutItem(this.#members, member);
    if (!member.bounded) this.#unbounded--;
    this.context.onMembersChanged(this);
    if (!this.grouped) return this.end();

    const names = this.#memberNames!;
    const namesakes = names.get(member.name)! - 1;
    if (namesakes > 0) names.set(member.name, namesakes);
    else names.delete(member.name);
    if (namesakes === 0 && member.name !== this.name) this.context.releaseName(member.name, this);

    if (this.hasMembers) {
      if (this.bounded) this.#setLimits();
      this.endLingering(); // A batch may have been lingering for the member that left.
    } else {
      this.#backoffs?.run(false);
      this.endLingering();
      for (const assignment of this.assignments) assignment.rest();
    }
  }

  /** A member has learnt where it ends. `first` if until now it had no end at all. */
  barrierSet(first: boolean): void {
    if (first) this.#unbounded--;
    if (this.bounded) this.#setLimits();
  }

  /** Has each partition read no further than some member wants. */
  #setLimits(): void {
    for (const reader of this.assignments.flatMap(({ readers }) => readers)) {
      reader.limitTo(this.limitOf(reader));
    }
  }

  limitOf(reader: PartitionReader): number | undefined {
    if (!this.bounded) return undefined;
    return this.members.reduce(
      (end, { barrier }) => Math.max(end, barrier?.goalOf(reader) ?? 0),
      0,
    );
  }

  // Lanes that wait for a timer.

  get backoffs(): Backoffs {
    return this.#backoffs ??= new Backoffs(this.hasMembers);
  }

  addLingering(lane: Lane): void {
    this.#lingering = withItem(this.#lingering, lane);
  }

  removeLingering(lane: Lane): void {
    this.#lingering = withoutItem(this.#lingering, lane);
  }

  /** Has the lanes that linger offered again. */
  endLingering(): void {
    for (const lane of itemsOf(this.#lingering)) lane.endSleep();
  }

  /** Stops all timers, and has their lanes offered again. */
  endSleeps(): void {
    this.endLingering();
    this.#backoffs?.wakeAll();
  }

  // Waiting for progress.

  get watched(): boolean {
    return this.#watchers !== undefined;
  }

  /** Whether a drain is under way, during which batches do not linger. */
  get draining(): boolean {
    return this.#drains > 0 || this.context.draining;
  }

  /** Something has happened that a watcher may be waiting for. */
  changed(): void {
    if (this.#watchers === undefined) return;
    for (const watcher of itemsOf(this.#watchers)) watcher();
  }

  /** Calls `callback` once, at the first change after which `done` holds. */
  watch(done: () => boolean, callback: () => void): Cancel {
    let waiting = true;
    const cancel = () => {
      waiting = false;
      this.#watchers = withoutItem(this.#watchers, watcher);
    };
    const watcher = () => {
      if (!waiting || !done()) return;
      cancel();
      callback();
    };
    this.#watchers = withItem(this.#watchers, watcher);
    return { cancel };
  }

  /** Waits until `done` holds, and resolves with `false` if `deadline` comes first. */
  async drain(
    done: () => boolean,
    signal: AbortSignal | undefined,
    deadline?: Selectable<undefined>,
  ): Promise<boolean> {
    const drained: Selectable<undefined> = {
      [CASE]: {
        ready: done,
        poll: () => done() ? undefined : PENDING,
        wait: (waiter) => this.watch(done, () => waiter.resolve(undefined)),
      },
    };
    this.#drains++;
    try {
      this.endLingering();
      const { key } = await select({ drained, deadline }, { priority: true, signal });
      return key === "drained";
    } finally {
      this.#drains--;
    }
  }
}
