import { onAbort, throwIfAborted } from "../base/abort.ts";
import { BOOLEAN, cannot, check, checkOptions, type Rules, SIGNAL } from "../base/check.ts";
import { pace, paced } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { FUNCTION, PLAIN_OBJECT, TEXT } from "../base/rules.ts";
import { show } from "../base/show.ts";
import { snapshot } from "../storage/clone.ts";
import { type Entry, NO_HEADERS, type Receipt, receiptOf } from "../storage/entry.ts";
import { brokerClosed, InvalidPayloadError } from "../storage/errors.ts";
import type { AppendOptions, PendingPublish } from "../storage/publish_queue.ts";
import { appendAll, PAYLOADS, type Payloads } from "./publish_all.ts";
import type { OpenTopics, TopicHandle } from "./topics.ts";
import type { PublishAllOptions, PublishOptions, Schema } from "./types.ts";

const ACTION = "publish to";
const OPTIONS: Rules = { key: TEXT, headers: PLAIN_OBJECT, signal: SIGNAL, wait: BOOLEAN };
const ALL_OPTIONS: Rules = { key: FUNCTION, headers: PLAIN_OBJECT, signal: SIGNAL };
const WAIT: AppendOptions = {};

/** Checks what is published, and hands it to its topic. */
export class Publisher {
  readonly #topics: OpenTopics;
  /** The way to stop each `publishAll` that is under way, and its topic. */
  readonly #streams = new Map<AbortController, string>();
  #progress = 0;
  #closed = false;

  constructor(topics: OpenTopics) {
    this.#topics = topics;
  }

  /** Whether a `publishAll` is under way. */
  get streaming(): boolean {
    return this.#streams.size > 0;
  }

  /** A number that changes whenever one of those moves on. */
  get progress(): number {
    return this.#progress;
  }

  publish(name: string, payload: unknown, options: PublishOptions | undefined): Promise<Receipt> {
    try {
      let appendOptions = WAIT;
      let headers = NO_HEADERS;
      if (options !== undefined && !isOnlyKey(options)) {
        checkOptions(options, OPTIONS, ACTION, name);
        headers = copyHeaders(name, options.headers);
        appendOptions = { wait: options.wait, signal: options.signal };
        throwIfAborted(options.signal);
      }
      const handle = this.#handle(name);
      const entry = createEntry(handle, payload, options?.key, headers);
      const pending = this.#append(handle, entry, appendOptions);
      if (pending !== undefined) return paced(pending.promise, pace());
      // Not through `paced`: V8 knows that a fresh receipt has no `then`, and does not look for one.
      const turn = pace();
      return turn === undefined ? Promise.resolve(receiptOf(entry)) : receiptAfter(turn, entry);
    } catch (error) {
      return paced(Promise.reject(error), pace());
    }
  }

  async publishAll(name: string, payloads: Payloads, options?: PublishAllOptions): Promise<number> {
    checkOptions(options, ALL_OPTIONS, ACTION, name);
    check(payloads, PAYLOADS, "payloads", ACTION, name);
    const { key: keyOf, signal } = options ?? {};
    const headers = copyHeaders(name, options?.headers);
    this.#handle(name);
    const append = (payload: unknown, appendOptions: AppendOptions) => {
      const key = keyOf?.(payload);
      if (key !== undefined) check(key, TEXT, "what key() returns", ACTION, name);
      const handle = this.#handle(name);
      this.#progress++;
      return this.#append(handle, createEntry(handle, payload, key, headers), appendOptions);
    };
    const awaitRoom = (partition: number) => {
      this.#progress++;
      return this.#topics.find(name)?.topic.awaitRoom(partition);
    };
    const stop = new AbortController();
    let abortWatch: Cancel | undefined;
    if (signal?.aborted) stop.abort(signal.reason);
    else if (signal) abortWatch = onAbort(signal, () => stop.abort(signal.reason));
    this.#streams.set(stop, name);
    try {
      return await appendAll(payloads, stop, append, awaitRoom);
    } finally {
      abortWatch?.cancel();
      this.#streams.delete(stop);
    }
  }

  #handle(name: string): TopicHandle {
    if (this.#closed) throw brokerClosed(ACTION, name);
    return this.#topics.get(name, "publish");
  }

  #append(handle: TopicHandle, entry: Entry, options: AppendOptions): PendingPublish | undefined {
    if (!handle.open) this.#topics.open([handle]);
    return handle.topic.append(entry, options);
  }

  /** Refuses all publishes from now on, waiting ones too. */
  close(): void {
    this.#closed = true;
    for (const { topic } of this.#topics.all()) {
      topic.rejectPending(() => brokerClosed(ACTION, topic.name));
    }
    for (const [stop, name] of this.#streams) stop.abort(brokerClosed(ACTION, name));
  }
}

/** Whether `options` is `{ key: text }`. A full check would cost half as much as the publish. */
function isOnlyKey(options: PublishOptions): boolean {
  for (const name in options) {
    if (name !== "key") return false;
  }
  return typeof options?.key === "string";
}

function receiptAfter(turn: Promise<unknown>, entry: Entry): Promise<Receipt> {
  const receipt = receiptOf(entry);
  return turn.then(() => receipt);
}

function createEntry(
  handle: TopicHandle,
  payload: unknown,
  key: string | undefined,
  headers: Entry["headers"],
): Entry {
  const { name: topic, config: { clone } } = handle.topic;
  const { schema } = handle.settings;
  if (schema !== undefined) validate(topic, payload, schema);
  if (clone) payload = snapshot(topic, payload);
  // The engine fills in its place. If the timestamp started as a number, V8 would allocate a heap
  // number for each entry, rather than have them share the clock's reading.
  return {
    id: "",
    topic,
    partition: 0,
    offset: 0,
    timestamp: undefined as never,
    key,
    headers,
    payload,
    clone,
  };
}

function validate(topic: string, payload: unknown, schema: Schema): void {
  const result = schema["~standard"].validate(payload);
  if (result instanceof Promise) {
    result.catch(() => {});
    throw new TypeError(`${cannot(ACTION, topic)}: its schema must be synchronous`);
  }
  if (result.issues) throw new InvalidPayloadError(topic, result.issues);
}

function copyHeaders(topic: string, headers: PublishOptions["headers"]): Entry["headers"] {
  if (headers === undefined) return NO_HEADERS;
  const entries = Object.entries(headers).filter(([, value]) => value !== undefined);
  for (const [name, value] of entries) {
    if (!TEXT.is(value)) check(value, TEXT, `header ${show(name)}`, ACTION, topic);
  }
  return Object.freeze(Object.fromEntries(entries) as Entry["headers"]);
}
