import { cannot } from "../../base/check.ts";
import { RESOLVED } from "../../base/pace.ts";
import type { Cancel } from "../../base/queue.ts";
import { select } from "../../channel/select.ts";
import type { StatedConfig } from "../../storage/config.ts";
import type {
  Backlog,
  GroupSpec,
  OwnLag,
  PendingFilter,
  Server,
  StartPosition,
  Store,
  StoredGroup,
  WantedGroup,
} from "../../storage/engine.ts";
import type { Entry, LetterRef, Unsettled } from "../../storage/entry.ts";
import { renew } from "../codec/codec.ts";
import { realNow } from "../clock/clock.ts";
import { seek, setPaused, storedTopics } from "./commands.ts";
import { mapFew } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { settingsOf } from "./format.ts";
import { deleteGroup } from "./groups.ts";
import { listStreams, type StreamInfo } from "./jetstream.ts";
import { NatsLetters } from "./letters.ts";
import { pendingOn } from "./pending.ts";
import { Redrives } from "./redrives.ts";
import { backlogsOf } from "./stats.ts";
import type { Limits } from "./stream.ts";
import { defineGroup } from "./subscribe.ts";
import { NatsTopic } from "./topic.ts";

/** How long past its deadline closing may take to hand back what this broker holds. */
const GRACE_MS = 1000;
/** Sweeping for old history lists every stream, and so takes at most one part in this many. */
const EXPIRY_SPACING = 100;

export class NatsStore implements Store, Server {
  readonly server: Server = this;
  readonly durable = true;
  readonly letters: NatsLetters;
  readonly #context: NatsContext;
  readonly #redrives: Redrives;
  #names: string[] = [];
  #expiring: Promise<void> | undefined;
  #nextExpiry = 0;

  constructor(context: NatsContext) {
    this.#context = context;
    this.letters = new NatsLetters(context);
    this.#redrives = new Redrives(context, this.letters);
  }

  topic(name: string, stated: StatedConfig): NatsTopic {
    return new NatsTopic(this.#context, name, stated);
  }

  topicNames(): string[] {
    return this.#names;
  }

  async #streams(): Promise<StreamInfo[]> {
    const { api, prefix } = this.#context;
    const streams = await listStreams(api, `${prefix}.topic.>`);
    return streams.filter(({ config }) => config.name.startsWith(`${prefix}_topic_`));
  }

  async refresh(): Promise<void> {
    const streams = await this.#streams();
    this.#names = streams.map(({ config }) => settingsOf<{ topic: string }>(config).topic);
  }

  /** Only the server knows of them, so they are swept in the background instead. */
  agingTopics(): never[] {
    const start = realNow();
    if (start < this.#nextExpiry) return [];
    this.#nextExpiry = Infinity;
    // It is only housekeeping, so an outage is left for the calls that it fails to report.
    this.#expiring = this.#expire().catch(() => {}).then(() => {
      this.#nextExpiry = start + (realNow() - start) * EXPIRY_SPACING;
    });
    return [];
  }

  async #expire(): Promise<void> {
    for (const { config, state } of await this.#streams()) {
      const { topic: name, ...limits } = settingsOf<Limits & { topic: string }>(config);
      const { retainAge } = limits;
      if (this.#context.host.ageOf({ name, ...limits }) > retainAge) continue;
      if (state.messages === 0 || Date.parse(state.first_ts) >= Date.now() - retainAge) continue;
      const topic = this.topic(name, { defaults: {}, own: {} });
      await topic.refresh();
      await topic.purger.sweep();
    }
  }

  renew(entry: Entry): Entry {
    return renew(entry, this.#context.codec);
  }

  admit({ topics, order, name }: WantedGroup, grouped: boolean): void {
    if ("match" in topics) {
      const reason = "the NATS engine has no { match }. List the topics";
      throw new TypeError(`${cannot("subscribe to", topics.match)}: ${reason}`);
    }
    if (grouped && order === "key") {
      const reason = 'on NATS a group cannot have order: "key". Leave "order" out, and give the ' +
        "topic more partitions before its first use: { topics: { name: { partitions: 16 } } }. " +
        "Each key stays in order, and concurrency can be as high as that number";
      throw new TypeError(`${cannot("join", name)}: ${reason}`);
    }
    this.#redrives.serve();
  }

  // Neither has anything to do: the server holds a group's messages, and subscribing records it.
  groups(): StoredGroup[] {
    return [];
  }

  saveGroup(): void {}

  ends(topic: NatsTopic, due: boolean): Promise<number[]> {
    return topic.ends(due);
  }

  redrive(letters: readonly LetterRef[]): Promise<number> {
    return this.#redrives.start(letters);
  }

  inspect(topics: NatsTopic[], check: () => void): Promise<void> {
    const done = Promise.withResolvers<void>();
    const seen = Promise.all(topics.map((topic) => topic.hold(done.promise, false)));
    return seen.then(check).finally(done.resolve);
  }

  defineGroup(
    spec: WantedGroup,
    topics: NatsTopic[],
    from: StartPosition,
  ): Promise<GroupSpec["order"]> {
    // It takes its place in the group's order and in each topic's at once, so that it waits only for
    // earlier calls, and later ones wait for it.
    const done = Promise.withResolvers<void>();
    const opened = Promise.all(topics.map((topic) => topic.hold(done.promise, true)));
    opened.catch(() => {}); // It is awaited only after earlier calls on the group.
    return this.#changeGroup(spec.name, async () => {
      await opened;
      return await defineGroup(this.#context, spec, topics, from);
    }).finally(done.resolve);
  }

  deleteGroup(name: string): Promise<void> {
    return this.#changeGroup(name, () => deleteGroup(this.#context, name));
  }

  setPaused(group: string, paused: boolean): Promise<void> {
    return this.#changeGroup(group, () => setPaused(this.#context, group, paused));
  }

  seek(group: string, from: StartPosition, topic: string | undefined): Promise<void> {
    // The publishes so far come before it. Which topics are the group's is not known yet.
    const busy = [...this.#context.topics].filter((topic) => topic.flushing());
    const published = Promise.allSettled(busy.map((topic) => topic.hold(RESOLVED, false)));
    return this.#changeGroup(group, async () => {
      await published;
      await seek(this.#context, group, from, topic);
    });
  }

  async pending({ topic, subscription }: PendingFilter, limit: number): Promise<Unsettled[]> {
    if (topic === undefined) await this.refresh();
    const topics = await storedTopics(this.#context, topic === undefined ? this.#names : [topic]);
    return (await mapFew(topics, (topic) => pendingOn(topic, subscription, limit))).flat();
  }

  async backlogs(): Promise<(Backlog | OwnLag)[]> {
    return (await mapFew([...this.#context.topics], backlogsOf)).flat();
  }

  /** Runs `change` after earlier calls on the group. It may make room in any topic. */
  #changeGroup<T>(name: string, change: () => Promise<T>): Promise<T> {
    const { scheduler, topics } = this.#context;
    return scheduler.inOrder(`group ${name}`, async (earlier) => {
      await earlier;
      const result = await change();
      for (const topic of topics) {
        for (const partition of topic.partitions) topic.released(partition);
      }
      return result;
    });
  }

  freezeEnds(): Cancel & { known: Promise<void> } {
    const context = this.#context;
    const subscribed = [...context.topics].filter(({ subscribers }) => subscribers.size > 0);
    const { cancel } = context.freezeEnds();
    const ends = Promise.all(subscribed.map((topic) => topic.ends(false)));
    const known = ends.then(() => context.wakeCursors());
    known.catch(() => {}); // If the drain is aborted, no one awaits it.
    return { known, cancel };
  }

  async close(deadline?: AbortSignal): Promise<void> {
    const { link, scheduler, topics } = this.#context;
    for (const topic of [...topics]) topic.forget();
    const idle = scheduler.idle();
    await select({ idle, deadline }, { priority: true });
    await link.sleep(GRACE_MS, Promise.all([idle, deadline?.aborted || this.#expiring]));
    scheduler.close();
    link.close();
  }
}
