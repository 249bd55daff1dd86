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

  /** The values of the keys that match a pattern, oldest first, as JSON. */
  async *scan<T>(pattern: string): AsyncGenerator<T> {
    const next_by_subj = this.#root + pattern;
    for (
      let seq = 1, found;
      (found = await this.#read({ seq, next_by_subj }));
      seq = found.seq + 1
    ) {
      yield JSON.parse(textOf(fromBase64(found.data!)));
    }
  }

  async #read(query: object): ReturnType<typeof readMessage> {
    if (this.#exists || await this.info()) return readMessage(this.#api, this.#config.name, query);
  }

  /** Returns `false` if an expectation among `fields` does not hold. */
  async put(key: string, value: Encoded, fields?: HeaderFields): Promise<boolean> {
    if (!this.#exists) await this.info(true);
    const { error } = await this.#api.requestWithRetry(this.#root + key, value, fields).catch(
      (error) => {
        this.#exists = false;
        throw error;
      },
    );
    if (error === undefined) return true;
    if (error.err_code === CODES.wrongLastSequence || error.err_code === CODES.sequenceInProcess) {
      return false;
    }
    throw new Refused(error);
  }

  /** Returns how many keys matched. */
  async remove(pattern: string): Promise<number> {
    if (!this.#exists && !await this.info()) return 0;
    return await purgeStream(this.#api, this.#config.name, { filter: this.#root + pattern });
  }
}
