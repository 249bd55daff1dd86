import { type Encoded, textOf } from "../codec/codec.ts";
import { fromBase64 } from "../codec/json.ts";
import type { Api } from "./api.ts";
import { CODES, Refused } from "./errors.ts";
import { describe, settingsOf } from "./format.ts";
import { openStream, purgeStream, readMessage, type StreamInfo } from "./jetstream.ts";
import type { HeaderFields } from "./link.ts";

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
    return (await this.getVersion<T>(key))[0];
  }

  /** Yields the JSON values and versions of the keys that match a pattern, oldest first. */
  async *scan<T>(pattern: string): AsyncGenerator<[value: T, version: number]> {
    const next_by_subj = this.#root + pattern;
    let found = await this.#read({ seq: 1, next_by_subj });
    while (found) {
      yield [JSON.parse(textOf(fromBase64(found.data!))), found.seq];
      found = await this.#read({ seq: found.seq + 1, next_by_subj });
    }
  }

  async #read(query: object): ReturnType<typeof readMessage> {
    if (this.#exists || await this.info()) return readMessage(this.#api, this.#config.name, query);
  }

  /** Returns `false` if a `Nats-Expected-…` header among `fields` does not hold. */
  async put(key: string, value: Encoded, fields?: HeaderFields): Promise<boolean> {
    if (!this.#exists) await this.info(true);
    const request = this.#api.request(this.#root + key, value, fields);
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

  /** Returns a JSON value, and a version that is 0 if there is none. */
  async getVersion<T>(key: string): Promise<[value: T | undefined, version: number]> {
    const found = await this.#read({ last_by_subj: this.#root + key });
    return found ? [JSON.parse(textOf(fromBase64(found.data!))), found.seq] : [undefined, 0];
  }

  /** Stores a JSON value. Returns `false` if the key is no longer at `version`. */
  replace(key: string, value: object, version: number): Promise<boolean> {
    const unchanged = { "Nats-Expected-Last-Subject-Sequence": String(version) };
    return this.put(key, JSON.stringify(value), unchanged);
  }

  /** Returns how many keys matched. With a `version`, it leaves any value that is newer. */
  async remove(pattern: string, version?: number): Promise<number> {
    if (!this.#exists && !await this.info()) return 0;
    const query = { filter: this.#root + pattern, seq: version && version + 1 };
    return await purgeStream(this.#api, this.#config.name, query);
  }
}
