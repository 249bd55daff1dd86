import type { Encoded } from "../codec/codec.ts";
import { type Api, CONFIRM_MS, RETRY_DELAY_MS } from "./api.ts";
import { CODES, isRefusal, Refused, RETRY_FOR_MS, Unanswered } from "./errors.ts";
import { describe, settingsOf } from "./format.ts";
import {
  deleteMessage,
  openStream,
  purgeBefore,
  readMessage,
  type StoredMessage,
  type StreamConfig,
  type StreamInfo,
} from "./jetstream.ts";
import type { HeaderFields } from "./link.ts";

/**
 * A stream that is written and read a message at a time, and has no consumers. It is made by the
 * first write. A key is the part of a subject after the stream's `root`.
 */
export class SideStream {
  readonly name: string;
  protected readonly api: Api;
  protected readonly root: string;
  readonly #config: StreamConfig;
  readonly #format: number;
  #exists = false;
  #creating: Promise<unknown> | undefined;

  constructor(api: Api, root: string, config: StreamConfig, format: number) {
    const subjects = [`${root}>`];
    this.name = config.name;
    this.api = api;
    this.root = root;
    this.#config = { ...config, subjects, description: describe({}, format) };
    this.#format = format;
  }

  /** Whether it was there when last asked for. */
  get exists(): boolean {
    return this.#exists;
  }

  /** With a `pattern`, the state lists the subjects that match: the first 100,000 as text sorts. */
  async info(create = false, pattern?: string): Promise<StreamInfo | undefined> {
    const query = pattern === undefined ? undefined : { subjects_filter: this.root + pattern };
    const open = () => openStream(this.api, this.name, create ? this.#config : undefined, query);
    let info = await open();
    if (info === undefined && this.#exists) {
      // A server that is starting up may report a stream missing that it has.
      await this.api.link.sleep(CONFIRM_MS);
      info = await open();
    }
    if (info) settingsOf(info.config, this.#format);
    this.#exists = info !== undefined;
    return info;
  }

  /** The oldest message from `seq` on whose key matches. */
  first(pattern: string, seq = 1): Promise<StoredMessage | undefined> {
    return this.#read({ seq, next_by_subj: this.root + pattern });
  }

  /** Yields the messages whose keys match, oldest first. */
  async *matching(pattern: string): AsyncGenerator<StoredMessage> {
    let found = await this.first(pattern);
    while (found) {
      yield found;
      found = await this.first(pattern, found.seq + 1);
    }
  }

  last(key: string): Promise<StoredMessage | undefined> {
    return this.#read({ last_by_subj: this.root + key });
  }

  at(seq: number): Promise<StoredMessage | undefined> {
    return this.#read({ seq });
  }

  async #read(query: object): Promise<StoredMessage | undefined> {
    if (!this.#exists && !await this.info()) return undefined;
    try {
      return await readMessage(this.api, this.name, query, [CODES.noMessage]);
    } catch (error) {
      if (!isRefusal(error, CODES.noStream)) throw error;
      return await this.info() && await readMessage(this.api, this.name, query);
    }
  }

  /** Stores a message, and returns its sequence number. */
  async append(key: string, data: Encoded, fields?: HeaderFields): Promise<number> {
    const { api } = this;
    if (!this.#exists) {
      await (this.#creating ??= this.info(true).finally(() => this.#creating = undefined));
    }
    const deadline = api.link.runningTime() + RETRY_FOR_MS;
    while (true) {
      const request = api.request<{ seq: number }>(this.root + key, data, fields);
      const { seq, error } = await request.catch((error) => {
        this.#exists = false; // No answer may mean that the stream was deleted.
        throw error;
      });
      if (error && error.err_code !== CODES.idInProcess) throw new Refused(error);
      if (seq) return seq;
      // An earlier try with the same `Nats-Msg-Id` is still being stored.
      if (api.link.runningTime() > deadline) throw new Unanswered();
      await api.link.sleep(RETRY_DELAY_MS);
    }
  }

  async delete(seq: number): Promise<void> {
    await deleteMessage(this.api, this.name, seq);
  }

  async deleteAll(pattern: string): Promise<void> {
    if (!await this.first(pattern)) return;
    await purgeBefore(this.api, this.name, this.root + pattern, Number.MAX_SAFE_INTEGER);
  }
}
