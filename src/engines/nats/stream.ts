import { DEFAULT_CONFIG, type TopicConfig } from "../../storage/config.ts";
import { randomToken } from "../../storage/ids.ts";
import { type Api, isBefore } from "./api.ts";
import type { NatsMessage } from "./client.ts";
import type { NatsContext } from "./context.ts";
import { CODES, Unanswered } from "./errors.ts";
import { deliveryInfoOf, describe, settingsOf, tokenOf } from "./format.ts";
import {
  NANOS_PER_MS,
  openStream,
  purgeBefore,
  purgeStream,
  readMessage,
  refusesSafely,
  type StoredMessage,
  type StreamConfig,
  type StreamInfo,
  versionOf,
} from "./jetstream.ts";
import { readHeaders, withSearch } from "./search.ts";
import { WaitingStream } from "./waiting.ts";

/** Longer than any publish is retried for. */
export const DUPLICATE_WINDOW_MS = 40_000;
/** The most messages that one search reads. */
const MAX_READ = 20_000;
/** The first server whose atomic batches can have an id. */
export const FIRST_WITH_BATCHES = "2.12.1";
const UNBOUNDED = { max_msgs_per_subject: -1, discard_new_per_subject: false };

export type Limits = Omit<TopicConfig, "clone">;

/** What a topic's stream says of itself at one moment. */
export interface StreamState {
  readonly info: StreamInfo;
  readonly epoch: string;
  readonly limits: Limits;
  /** That of the server that keeps the stream, if it is known. */
  readonly version: string | undefined;
  /** The oldest offset and the next one, over all partitions. */
  readonly start: number;
  readonly end: number;
  /** How many messages a partition holds. */
  held(partition: number): number;
}

/** Whether a consumer may send a message before its replicas know that the last one was settled. */
export function deliversUnreplicated({ info, version }: StreamState): boolean {
  return info.config.num_replicas > 1 && isBefore(version, "2.11.2");
}

function limitsOf(config: Limits): Limits {
  const { partitions, capacity, retainMessages, retainAge, maxWaiting, created } = config;
  // Older releases do not write these.
  const { idempotencyAge, idempotencyKeys } = { ...DEFAULT_CONFIG, ...config };
  return {
    ...{ partitions, capacity, retainMessages, retainAge, maxWaiting, created },
    ...{ idempotencyAge, idempotencyKeys },
  };
}

/** The stream of one topic. */
export class TopicStream {
  readonly name: string;
  readonly token: string;
  readonly waiting: WaitingStream;
  readonly #api: Api;
  readonly #topic: string;
  readonly #root: string;
  readonly #replicas: number;

  constructor(context: NatsContext, topic: string) {
    const { api, prefix, replicas } = context;
    this.token = tokenOf(topic);
    this.waiting = new WaitingStream(context, this.token);
    this.name = `${prefix}_topic_${this.token}`;
    this.#api = api;
    this.#topic = topic;
    this.#root = `${prefix}.topic.${this.token}.`;
    this.#replicas = replicas;
  }

  subject(partition: number): string {
    return this.#root + partition;
  }

  /** If the stream is missing and options are `stated`, creates it with those. */
  async fetchState(stated?: Partial<TopicConfig>): Promise<StreamState | undefined> {
    const limits = stated && limitsOf({ ...DEFAULT_CONFIG, ...stated });
    const config = limits && {
      name: this.name,
      subjects: Array.from({ length: limits.partitions }, (_, index) => this.subject(index)),
      num_replicas: this.#replicas,
      discard: "new",
      duplicate_window: DUPLICATE_WINDOW_MS * NANOS_PER_MS,
      ...!isBefore(this.#api.version, FIRST_WITH_BATCHES) && { allow_atomic: true },
      ...this.#settings(randomToken(), limits, 0),
    };
    const info = await openStream(this.#api, this.name, config, {
      subjects_filter: `${this.#root}*`,
    });
    if (info === undefined) return undefined;
    const settings = settingsOf<Limits & { epoch: string }>(info.config);
    const { first_seq, last_seq, messages, subjects } = info.state;
    return {
      info,
      epoch: settings.epoch,
      limits: limitsOf(settings),
      version: versionOf(this.#api, info),
      start: messages === 0 ? last_seq : first_seq - 1,
      end: last_seq,
      held: (partition) => subjects?.[this.subject(partition)] ?? 0,
    };
  }

  /**
   * The server's limit never falls below its `current` one, since it would discard unread messages
   * to meet it. A limit of -1 is none.
   */
  #settings(epoch: string, limits: Limits, current: number): object {
    const room = Math.max(
      limits.capacity + limits.retainMessages,
      current < 0 ? Infinity : current,
    );
    return {
      description: describe({ topic: this.#topic, epoch, ...limits }),
      ...Number.isSafeInteger(room)
        ? { max_msgs_per_subject: room, discard_new_per_subject: true }
        : UNBOUNDED,
    };
  }

  async update(state: StreamState, stated: Partial<TopicConfig>): Promise<StreamState> {
    const { info, epoch, limits } = state;
    const wanted = limitsOf({ ...limits, ...stated });
    if (describe(wanted) !== describe(limits)) {
      const settings = this.#settings(epoch, wanted, info.config.max_msgs_per_subject!);
      await this.#api.call(`STREAM.UPDATE.${this.name}`, { ...info.config, ...settings });
    }
    return { ...state, limits: wanted };
  }

  /** Has the stream take atomic batches if its server can, and refuse nothing if that is unsafe. */
  async adapt(state: StreamState): Promise<StreamState> {
    const { info, version } = state;
    const config = { ...info.config };
    if (!isBefore(version, FIRST_WITH_BATCHES)) config.allow_atomic = true;
    if (!refusesSafely(this.#api, info)) Object.assign(config, UNBOUNDED);
    const same = (name: keyof StreamConfig) => config[name] === info.config[name];
    if (same("allow_atomic") && same("max_msgs_per_subject")) return state;
    await this.#api.call(`STREAM.UPDATE.${this.name}`, config);
    return { ...state, info: { ...info, config } };
  }

  async delete(): Promise<void> {
    await this.waiting.delete();
    await this.#api.call(`STREAM.DELETE.${this.name}`, undefined, CODES.noStream);
  }

  /** Removes a partition's messages before `offset`, and returns their number. */
  async purge(partition: number, offset: number): Promise<number> {
    // A wildcard, because servers before 2.9.15 make a consumer forget the message that it has
    // out, and so lose it in a crash, if a purge has the very same filter.
    const filter = `*.topic.${this.token}.${partition}`;
    return await purgeBefore(this.#api, this.name, filter, offset + 1);
  }

  /** Removes nothing. Like any purge, it has the partition's consumers store their state anew. */
  async purgeNothing(partition: number): Promise<void> {
    const query = { filter: this.subject(partition), keep: Number.MAX_SAFE_INTEGER };
    await purgeStream(this.#api, this.name, query);
  }

  /** The oldest offset of a partition, if it holds any. */
  async startOf(state: StreamState, partition: number): Promise<number | undefined> {
    if (state.limits.partitions === 1) return state.start;
    if (state.held(partition) === 0) return undefined;
    const found = await this.read(state.start, partition);
    return found && found.seq - 1;
  }

  /** The message at `offset`, or with a `partition`, its first from there on. */
  read(offset: number, partition?: number): Promise<StoredMessage | undefined> {
    const next_by_subj = partition === undefined ? undefined : this.subject(partition);
    return readMessage(this.#api, this.name, { seq: offset + 1, next_by_subj });
  }

  /** The offset after a partition's newest message, if it holds any. */
  async endOf(state: StreamState, partition: number): Promise<number | undefined> {
    const held = state.held(partition);
    if (held === 0) return undefined;
    // Even a sole partition ends before its stream, if the newest message has been removed.
    if (held === state.end - state.start) return state.end;
    const query = { last_by_subj: this.subject(partition) };
    const last = await readMessage(this.#api, this.name, query);
    return last?.seq ?? await this.#bisectEnd(state, partition);
  }

  /** A 2.9 server finds no last message of a subject once a later one has been removed. */
  async #bisectEnd(state: StreamState, partition: number): Promise<number | undefined> {
    const subject = this.subject(partition);
    let end: number | undefined;
    let low = state.start + 1;
    let high = state.end;
    for (let seq = low; low <= high; seq = Math.floor((low + high) / 2)) {
      const found = await readMessage(this.#api, this.name, { seq, next_by_subj: subject });
      if (found) low = (end = found.seq) + 1;
      else high = seq - 1;
    }
    return end;
  }

  /** Where a partition's history starts. It may err towards keeping more. */
  async historyStart(state: StreamState, partition: number): Promise<number> {
    const { retainMessages, retainAge, partitions } = state.limits;
    if (retainMessages === 0) return state.end;
    if (retainAge !== Infinity) {
      return await this.seek(partition, Date.now() - retainAge, retainMessages);
    }
    if (state.held(partition) <= retainMessages) return 0;
    return partitions === 1
      ? state.end - retainMessages
      : await this.seek(partition, 0, retainMessages);
  }

  /**
   * Returns the first offset of a partition that was stored at or after `time`, and is among its
   * `newest` messages.
   */
  seek(partition: number, time: number, newest = Infinity): Promise<number> {
    // The server counts nanoseconds in 64 bits.
    const since = new Date(Math.min(time, Date.UTC(2200, 0)));
    const config = {
      filter_subject: this.subject(partition),
      ...time > 0 && { deliver_policy: "by_start_time", opt_start_time: since.toISOString() },
    };
    return withSearch(this.#api, this.name, config, async (search) => {
      let offset = search.delivered.stream_seq;
      const excess = Math.min(search.num_pending - newest, MAX_READ);
      await readHeaders(this.#api, this.name, search, excess, ({ reply }) => {
        offset = Math.max(offset, deliveryInfoOf(reply!).offset + 1);
      });
      return offset;
    });
  }

  /** Returns the first messages from `offset` on by their `Nats-Msg-Id`, without their payloads. */
  idsFrom(offset: number): Promise<Map<string, NatsMessage>> {
    const config = { deliver_policy: "by_start_sequence", opt_start_seq: Math.max(0, offset) + 1 };
    return withSearch(this.#api, this.name, config, async (search) => {
      const found = new Map<string, NatsMessage>();
      const count = Math.min(search.num_pending, MAX_READ);
      const complete = await readHeaders(this.#api, this.name, search, count, (message) => {
        found.set(message.headers?.get("Nats-Msg-Id") ?? "", message);
      });
      if (!complete) throw new Unanswered();
      return found;
    });
  }
}
