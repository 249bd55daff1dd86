import { type Encoded, textOf } from "../codec/codec.ts";
import type { Api } from "./api.ts";
import { CODES, isRefusal } from "./errors.ts";
import { purgeStream } from "./jetstream.ts";
import type { HeaderFields } from "./link.ts";
import { SideStream } from "./side_stream.ts";

/** A stream that keeps the last value for each key. */
export class KeyValue extends SideStream {
  constructor(api: Api, prefix: string, name: string, replicas: number, format = 1) {
    const config = { name: `${prefix}_${name}`, num_replicas: replicas, max_msgs_per_subject: 1 };
    super(api, `${prefix}.${name}.`, config, format);
  }

  async get(key: string): Promise<Uint8Array | undefined> {
    return (await this.last(key))?.data;
  }

  async getJson<T>(key: string): Promise<T | undefined> {
    return (await this.getVersion<T>(key))[0];
  }

  /** Yields the JSON values and versions of the keys that match a pattern, oldest first. */
  async *scan<T>(pattern: string): AsyncGenerator<[value: T, version: number]> {
    for await (const { data, seq } of this.matching(pattern)) yield [JSON.parse(textOf(data)), seq];
  }

  /** Returns `false` if a `Nats-Expected-…` header among `fields` does not hold. */
  async put(key: string, value: Encoded, fields?: HeaderFields): Promise<boolean> {
    try {
      await this.append(key, value, fields);
      return true;
    } catch (error) {
      const outdated = [CODES.wrongLastSequence, CODES.sequenceInProcess];
      if (outdated.some((code) => isRefusal(error, code))) return false;
      throw error;
    }
  }

  /** Returns a JSON value, and a version that is 0 if there is none. */
  async getVersion<T>(key: string): Promise<[value: T | undefined, version: number]> {
    const found = await this.last(key);
    return found ? [JSON.parse(textOf(found.data)), found.seq] : [undefined, 0];
  }

  /** Stores a JSON value. Returns `false` if the key is no longer at `version`. */
  replace(key: string, value: object, version: number): Promise<boolean> {
    const unchanged = { "Nats-Expected-Last-Subject-Sequence": String(version) };
    return this.put(key, JSON.stringify(value), unchanged);
  }

  /** Returns how many keys matched. With a `version`, it leaves any value that is newer. */
  async remove(pattern: string, version?: number): Promise<number> {
    if (!this.exists && !await this.info()) return 0;
    const query = { filter: this.root + pattern, seq: version && version + 1 };
    return await purgeStream(this.api, this.name, query);
  }
}
