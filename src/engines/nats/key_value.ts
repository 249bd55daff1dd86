import type { MaybePromise } from "../../storage/engine.ts";
import { type Encoded, textOf } from "../codec/codec.ts";
import { fromBase64 } from "../codec/json.ts";
import { type Api, CODES, type HeaderFields, Refused } from "./api.ts";
import { describe, settingsOf } from "./format.ts";
import { openStream, purgeStream, readMessage, type StreamInfo } from "./jetstream.ts";

/** A stream that keeps the last value for each key. It is made by the first `put`. */
export class KeyValue {
  readonly #api: Api;
  readonly #config: { name: string; num_replicas: number };
  readonly #root: string;
  #exists = false;

  constructor(api: Api, prefix: string, name: string, replicas: number) {
    this.#api = api;
    this.#config = { name: `${prefix}_${name}`, num_replicas: replicas };
    this.#root = `${prefix}.${name}.`;
  }

  async info(create = false): Promise<StreamInfo | undefined> {
    const subjects = [`${this.#root}>`];
    const config = { ...this.#config, subjects, description: describe(), max_msgs_per_subject: 1 };
    const info = await openStream(this.#api, config.name, create ? config : undefined);
    if (info) settingsOf(info.config);
    this.#exists = info !== undefined;
    return info;
  }

  async get(key: string): Promise<Uint8Array | undefined> {
    const found = await this.#read({ last_by_subj: this.#root + key });
    return found && fromBase64(found.data ?? "");
  }

  async getJson<T>(key: string): Promise<T | undefined> {
    const bytes = await this.get(key);
    return bytes && JSON.parse(textOf(bytes));
  }

  /** Yields the values of the keys that match a pattern, oldest first, parsed as JSON. */
  async *scan<T>(pattern: string): AsyncGenerator<T> {
    const next_by_subj = this.#root + pattern;
    let found = await this.#read({ seq: 1, next_by_subj });
    while (found) {
      yield JSON.parse(textOf(fromBase64(found.data!)));
      found = await this.#read({ seq: found.seq + 1, next_by_subj });
    }
  }

  async #read(query: object): ReturnType<typeof readMessage> {
    if (this.#exists || await this.info()) return readMessage(this.#api, this.#config.name, query);
  }

  /** Returns `false` if a `Nats-Expected-…` header among `fields` does not hold. */
  async put(key: string, value: Encoded, fields?: HeaderFields): Promise<boolean> {
    if (!this.#exists) await this.info(true);
    const request = this.#api.requestWithRetry(this.#root + key, value, fields);
    const { error } = await request.catch((error) => {
      this.#exists = false; // No answer may mean that the stream was deleted.
      throw error;
    });
    if (error === undefined) return true;
    if (error.err_code === CODES.wrongLastSequence || error.err_code === CODES.sequenceInProcess) {
      return false;
    }
    throw new Refused(error);
  }

  /**
   * Replaces a JSON value with what `change` makes of it, unless that is `undefined`. If another
   * broker has changed the value meanwhile, it starts again.
   */
  async update<T>(
    key: string,
    change: (value: T | undefined) => MaybePromise<T | undefined>,
  ): Promise<void> {
    while (true) {
      const found = await this.#read({ last_by_subj: this.#root + key });
      const value = await change(found && JSON.parse(textOf(fromBase64(found.data!))));
      if (value === undefined) return;
      const unchanged = { "Nats-Expected-Last-Subject-Sequence": String(found?.seq ?? 0) };
      if (await this.put(key, JSON.stringify(value), unchanged)) return;
    }
  }

  /** Returns how many keys matched. */
  async remove(pattern: string): Promise<number> {
    if (!this.#exists && !await this.info()) return 0;
    return await purgeStream(this.#api, this.#config.name, { filter: this.#root + pattern });
  }
}
