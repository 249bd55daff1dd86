// The index of scheduled messages by due time. A timer is an empty message whose subject has its
// topic, its time, and the sequence number and size of the scheduled message:
//
//   <topic>.<eight hex digits, a token each: the time's bucket>.<time>-<sequence>-<size>
//
// So the server can say whether a range of buckets has any timer, and list those of one. Neither it
// nor a broker holds anything in memory for a message until that is due, apart from the subject.

import { type Api, isBefore } from "../api.ts";
import { KeyValue } from "../key_value.ts";
import { withSearch } from "../search.ts";

export const BUCKET_MS = 4096;
const DIGITS = 8;
/** They last until the year 2527. All later times are in the last bucket. */
const BUCKETS = 16 ** DIGITS;
/** While the stream has no more timers than this, a topic's are listed all at once. */
const FEW = 2000;

export interface Timer {
  readonly at: number;
  readonly seq: number;
  /** The length of its payload, so that a page is bounded before it is read. */
  readonly size: number;
}

export interface Earliest {
  /** In order. They may be left out if none is due. */
  readonly timers: readonly Timer[];
  /** None is due before this. */
  readonly next: number;
}

export const NO_TIMERS: Earliest = { timers: [], next: Infinity };

function bucketOf(at: number): number {
  return Math.min(Math.floor(at / BUCKET_MS), BUCKETS - 1);
}

function hex(value: number, digits: number): string {
  return value.toString(16).padStart(digits, "0");
}

/** What the subjects of the `16 ** level` buckets from `start` on begin with. */
function pathOf(token: string, start: number, level: number): string {
  return [token, ...hex(start, DIGITS).slice(0, DIGITS - level), ""].join(".");
}

/** The numbers have a fixed width, so that subjects sort as timers do. */
function keyOf(token: string, { at, seq, size }: Timer): string {
  return `${pathOf(token, bucketOf(at), 0)}${hex(at, 14)}-${hex(seq, 12)}-${hex(size, 1)}`;
}

function timerOf(subject: string): Timer {
  const [at, seq, size] = subject.slice(subject.lastIndexOf(".") + 1).split("-");
  return { at: parseInt(at!, 16), seq: parseInt(seq!, 16), size: parseInt(size!, 16) };
}

export class TimerIndex {
  readonly #api: Api;
  readonly #root: string;
  readonly #stream: KeyValue;
  #size = 0;

  constructor(api: Api, prefix: string, replicas: number) {
    this.#api = api;
    this.#root = `${prefix}.timers.`;
    this.#stream = new KeyValue(api, prefix, "timers", replicas, 2);
  }

  /** Whether any broker was known to have scheduled anything, when the server was last asked. */
  get exists(): boolean {
    return this.#stream.exists;
  }

  /** How many there are, in all topics. */
  async total(create = false): Promise<number> {
    return this.#size = (await this.#stream.info(create))?.state.messages ?? 0;
  }

  async count(token: string): Promise<number> {
    if (!await this.#stream.first(`${token}.>`)) return 0;
    const config = { filter_subject: `${this.#root}${token}.>` };
    return await withSearch(this.#api, this.#stream.name, config, (all) => all.num_pending);
  }

  async add(token: string, timer: Timer): Promise<void> {
    await this.#stream.put(keyOf(token, timer), "");
  }

  /** Returns its sequence number in this stream, if it is there. */
  async find(token: string, timer: Timer): Promise<number | undefined> {
    // A 2.9 server may miss a subject's last message once a later one has been removed.
    const key = keyOf(token, timer);
    const old = isBefore(this.#api.version, "2.10");
    return (await (old ? this.#stream.first(key) : this.#stream.last(key)))?.seq;
  }

  async remove(token: string, timer: Timer): Promise<void> {
    const seq = await this.find(token, timer);
    if (seq !== undefined) await this.#stream.delete(seq);
  }

  removeAll(token: string): Promise<void> {
    return this.#stream.deleteAll(`${token}.>`);
  }

  /** Finds a topic's earliest timers, given that it has none before `from`. */
  async earliest(token: string, from: number): Promise<Earliest> {
    if (this.#size <= FEW) return await this.#list(`${token}.>`);
    // Steps over ranges that are empty, as wide as they come, and narrows those that are not.
    let start = bucketOf(from);
    let level = start === 0 ? DIGITS : 0;
    while (start < BUCKETS) {
      const pattern = `${pathOf(token, start, level)}>`;
      if (!await this.#stream.first(pattern)) {
        start += 16 ** level;
        while (level < DIGITS && start % 16 ** (level + 1) === 0) level++;
      } else if (level > 0) {
        level--;
      } else if (start * BUCKET_MS > Date.now()) {
        return { timers: [], next: start * BUCKET_MS }; // Its list may be long, and can wait.
      } else {
        const found = await this.#list(pattern);
        if (found.timers.length > 0) return found;
        start++;
      }
    }
    return NO_TIMERS;
  }

  async #list(pattern: string): Promise<Earliest> {
    const info = await this.#stream.info(false, pattern);
    this.#size = info?.state.messages ?? 0;
    const timers = Object.keys(info?.state.subjects ?? {}).sort().map(timerOf);
    return { timers, next: timers[0]?.at ?? Infinity };
  }
}
