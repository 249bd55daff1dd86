import { onAbort, throwIfAborted } from "../base/abort.ts";
import { BOOLEAN, check, checkOptions, type Rules, SIGNAL } from "../base/check.ts";
import { pace, paced } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { FUNCTION, PLAIN_OBJECT, SOME_TEXT, TEXT } from "../base/rules.ts";
import { type Entry, NO_HEADERS, type Receipt, receiptOf } from "../storage/entry.ts";
import { brokerClosed } from "../storage/errors.ts";
import type { Peers } from "../storage/peers.ts";
import type { AppendOptions, PendingPublish } from "../storage/publish_queue.ts";
import { copyHeaders, createEntry } from "./entries.ts";
import { appendAll, PAYLOADS, type Payloads } from "./publish_all.ts";
import type { OpenTopics, TopicHandle } from "./topics.ts";
import type { PublishAllOptions, PublishOptions } from "./types.ts";

const ACTION = "publish to";
const OPTIONS: Rules = {
  key: TEXT,
  headers: PLAIN_OBJECT,
  signal: SIGNAL,
  wait: BOOLEAN,
  idempotencyKey: SOME_TEXT,
};
const ALL_OPTIONS: Rules = {
  key: FUNCTION,
  headers: PLAIN_OBJECT,
  signal: SIGNAL,
  idempotencyKey: FUNCTION,
};
const WAIT: AppendOptions = {};

/** Checks what is published, and hands it to its topic. */
export class Publisher {
  readonly #topics: OpenTopics;
  readonly #peers: Peers | undefined;
  /** The way to stop each `publishAll` that is under way, and its topic. */
  readonly #streams = new Map<AbortController, string>();
  #progress = 0;
  #closed = false;

  constructor(topics: OpenTopics, peers: Peers | undefined) {
    this.#peers = peers;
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

  /** Telemetry passes `headers` to add. */
  publish(
    name: string,
    payload: unknown,
    options: PublishOptions | undefined,
    headers: Entry["headers"] = NO_HEADERS,
  ): Promise<Receipt> {
    try {
      let appendOptions = WAIT;
      if (options !== undefined && !hasOnlyKeys(options)) {
        checkOptions(options, OPTIONS, ACTION, name);
        headers = copyHeaders(ACTION, name, options.headers, headers);
        appendOptions = { wait: options.wait, signal: options.signal };
        throwIfAborted(options.signal);
        if (options.wait === false) this.#peers?.catchUp(); // Another broker may have made room.
      }
      const handle = this.#handle(name);
      const entry = createEntry(handle, payload, options?.key, headers);
      const idempotencyKey = options?.idempotencyKey;
      if (idempotencyKey !== undefined) {
        const pending = this.#appendOnce(handle, entry, idempotencyKey, appendOptions);
        const receipt = pending?.promise ?? Promise.resolve(entry.duplicate ?? receiptOf(entry));
        return paced(receipt, pace());
      }
      const pending = this.#append(handle, entry, appendOptions);
      if (pending !== undefined) return paced(pending.promise, pace());
      // Not through `paced`: V8 knows that a fresh receipt has no `then`, and does not look for one.
      const turn = pace();
      return turn === undefined ? Promise.resolve(receiptOf(entry)) : receiptAfter(turn, entry);
    } catch (error) {
      return paced(Promise.reject(error), pace());
    }
  }

  /** Telemetry passes headers to add, and a function that counts each message that is accepted. */
  async publishAll(
    name: string,
    payloads: Payloads,
    options: PublishAllOptions | undefined,
    added: Entry["headers"] = NO_HEADERS,
    sent?: () => void,
  ): Promise<number> {
    checkOptions(options, ALL_OPTIONS, ACTION, name);
    check(payloads, PAYLOADS, "payloads", ACTION, name);
    const { key: keyOf, idempotencyKey: onceBy, signal } = options ?? {};
    const headers = copyHeaders(ACTION, name, options?.headers, added);
    this.#handle(name);
    const append = (payload: unknown, appendOptions: AppendOptions) => {
      const key = keyOf?.(payload);
      if (key !== undefined) check(key, TEXT, "what key() returns", ACTION, name);
      const once = onceBy?.(payload);
      if (once !== undefined) check(once, SOME_TEXT, "what idempotencyKey() returns", ACTION, name);
      const handle = this.#handle(name);
      const entry = createEntry(handle, payload, key, headers);
      this.#progress++;
      const pending = once === undefined
        ? this.#append(handle, entry, appendOptions)
        : this.#appendOnce(handle, entry, once, appendOptions);
      if (sent === undefined) return pending;
      if (pending === undefined) sent();
      else pending.promise.then(sent, () => {});
      return pending;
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
    if (!handle.used) this.#topics.use(handle);
    return handle.topic.append(entry, options);
  }

  #appendOnce(
    handle: TopicHandle,
    entry: Entry,
    key: string,
    options: AppendOptions,
  ): PendingPublish | undefined {
    if (!handle.used) this.#topics.use(handle);
    entry.idempotencyKey = key;
    return handle.topic.appendOnce(entry, options);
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

/**
 * Whether `options` has a valid `key` or `idempotencyKey`, or both, and nothing else. A full check
 * would cost half as much as the publish.
 */
function hasOnlyKeys(options: PublishOptions): boolean {
  let valid = false;
  for (const name in options) {
    if (name === "key") valid = typeof options.key === "string";
    else valid = name === "idempotencyKey" && SOME_TEXT.is(options.idempotencyKey);
    if (!valid) break;
  }
  return valid;
}

function receiptAfter(turn: Promise<unknown>, entry: Entry): Promise<Receipt> {
  const receipt = receiptOf(entry);
  return turn.then(() => receipt);
}
