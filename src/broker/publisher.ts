import { onAbort } from "../base/abort.ts";
import { BOOLEAN, cannot, check, checkOptions, type Rules, SIGNAL } from "../base/check.ts";
import { pace, paced } from "../base/pace.ts";
import { FUNCTION, PLAIN_OBJECT, TEXT } from "../base/rules.ts";
import { show } from "../base/show.ts";
import { type Entry, NO_HEADERS, type Receipt, receiptOf } from "../storage/entry.ts";
import { brokerClosed, InvalidPayloadError } from "../storage/errors.ts";
import type { Admission, Ticket } from "../storage/line.ts";
import { ITERABLE, pump } from "./pump.ts";
import type { Slot, Topics } from "./topics.ts";
import type { PublishAllOptions, PublishOptions, Schema } from "./types.ts";

const ACTION = "publish to";
const OPTIONS: Rules = { key: TEXT, headers: PLAIN_OBJECT, signal: SIGNAL, wait: BOOLEAN };
const ALL_OPTIONS: Rules = { key: FUNCTION, headers: PLAIN_OBJECT, signal: SIGNAL };
const WAIT: Admission = {};

/** Checks what is published, and hands it to its topic. */
export class Publisher {
  /** The `publishAll` calls under way, with their topics. */
  readonly pumps: Map<AbortController, string> = new Map();
  /** How many messages those have published. */
  pumped = 0;
  readonly #topics: Topics;
  #closed = false;

  constructor(topics: Topics) {
    this.#topics = topics;
  }

  publish(name: string, payload: unknown, options: PublishOptions | undefined): Promise<Receipt> {
    try {
      let admission = WAIT;
      let headers = NO_HEADERS;
      if (options !== undefined) {
        checkOptions(options, OPTIONS, ACTION, name);
        headers = copyHeaders(name, options.headers);
        admission = { wait: options.wait, signal: options.signal };
        options.signal?.throwIfAborted();
      }
      const slot = this.#slot(name);
      const entry = draft(slot, payload, options?.key, headers);
      const ticket = this.#append(slot, entry, admission);
      if (ticket !== undefined) return paced(ticket.promise);
      // Not through `paced`: resolving with a fresh literal spares the search for its `then`.
      const turn = pace();
      return turn === undefined ? Promise.resolve(receiptOf(entry)) : receiptAfter(turn, entry);
    } catch (error) {
      return paced(Promise.reject(error));
    }
  }

  async publishAll(name: string, source: unknown, options?: PublishAllOptions): Promise<number> {
    checkOptions(options, ALL_OPTIONS, ACTION, name);
    check(source, ITERABLE, "payloads", ACTION, name);
    const { key: keyOf, signal } = options ?? {};
    const headers = copyHeaders(name, options?.headers);
    this.#slot(name);
    const stop = new AbortController();
    const abort = () => stop.abort(signal!.reason);
    const watch = signal?.aborted ? void abort() : signal && onAbort(signal, abort);
    this.pumps.set(stop, name);
    try {
      return await pump(source as Iterable<unknown>, stop, (payload, admission) => {
        const key = keyOf?.(payload);
        if (key !== undefined) check(key, TEXT, "what key() returns", ACTION, name);
        const slot = this.#slot(name);
        this.pumped++;
        return this.#append(slot, draft(slot, payload, key, headers), admission);
      });
    } finally {
      watch?.cancel();
      this.pumps.delete(stop);
    }
  }

  #slot(name: string): Slot {
    if (this.#closed) throw brokerClosed(ACTION, name);
    return this.#topics.get(name, "publish");
  }

  #append(slot: Slot, entry: Entry, admission: Admission): Ticket | undefined {
    if (!slot.open) this.#topics.open([slot]);
    return slot.topic.append(entry, admission);
  }

  /** Refuses all publishes from now on, waiting ones too. */
  close(): void {
    this.#closed = true;
    for (const { topic } of this.#topics.all()) {
      topic.turnAway(() => brokerClosed(ACTION, topic.name));
    }
    for (const [stop, name] of this.pumps) stop.abort(brokerClosed(ACTION, name));
  }
}

function receiptAfter(turn: Promise<unknown>, entry: Entry): Promise<Receipt> {
  const receipt = receiptOf(entry);
  return turn.then(() => receipt);
}

function draft(
  slot: Slot,
  payload: unknown,
  key: string | undefined,
  headers: Entry["headers"],
): Entry {
  const { name: topic, config: { clone } } = slot.topic;
  const { schema } = slot.settings;
  if (schema !== undefined) validate(topic, payload, schema);
  if (clone) payload = snapshot(topic, payload);
  return { id: "", topic, partition: 0, offset: 0, timestamp: NaN, key, headers, payload, clone };
}

function validate(topic: string, payload: unknown, schema: Schema): void {
  const result = schema["~standard"].validate(payload);
  if (result instanceof Promise) {
    result.catch(() => {});
    throw new TypeError(`${cannot(ACTION, topic)}: its schema must be synchronous`);
  }
  if (result.issues) throw new InvalidPayloadError(topic, result.issues);
}

function snapshot(topic: string, payload: unknown): unknown {
  try {
    return structuredClone(payload);
  } catch (cause) {
    const message = `it cannot be cloned (${show(cause)})`;
    throw new InvalidPayloadError(topic, [{ message }], { cause });
  }
}

function copyHeaders(topic: string, headers: Entry["headers"] | undefined): Entry["headers"] {
  if (headers === undefined) return NO_HEADERS;
  const entries = Object.entries(headers);
  for (const [name, value] of entries) {
    if (!TEXT.is(value)) check(value, TEXT, `header ${show(name)}`, ACTION, topic);
  }
  return Object.freeze(Object.fromEntries(entries));
}
