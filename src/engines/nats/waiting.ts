// A topic's waiting stream has the jobs that groups without order have taken out of the topic's own:
// those in a backoff, handed back, or long in hand. There they would keep all later messages from
// being purged.
//
// A job has a subject to itself, so a new copy replaces the old. For each consumer of such a group
// there is one of the same name here, and an ack to that one removes the job.

import type { Api } from "./api.ts";
import type { NatsContext } from "./context.ts";
import { CODES, Refused } from "./errors.ts";
import { describe, lastNumberOf, settingsOf, tokenOf } from "./format.ts";
import {
  consumerInfo,
  createConsumer,
  deleteConsumer,
  deleteMessage,
  listConsumers,
  openStream,
  purgeBefore,
  readMessage,
  type StoredMessage,
  type StreamInfo,
} from "./jetstream.ts";
import type { HeaderFields } from "./link.ts";
import type { Partition } from "./partition.ts";

const FORMAT = 2;

export class WaitingStream {
  readonly name: string;
  readonly #api: Api;
  readonly #root: string;

  constructor({ api, prefix }: NatsContext, token: string) {
    this.name = `${prefix}_waiting_${token}`;
    this.#api = api;
    this.#root = `${prefix}.waiting.${token}.`;
  }

  /** What the subjects of one consumer's jobs begin with. */
  rootOf(group: string, { epoch, index }: Pick<Partition, "epoch" | "index">): string {
    return `${this.#root}${tokenOf(group)}.${epoch}.${index}.`;
  }

  /** Creates the stream if it is missing and `replicas` is given. */
  async #info(replicas?: number): Promise<StreamInfo | undefined> {
    const config = replicas === undefined ? undefined : {
      name: this.name,
      description: describe({}, FORMAT),
      subjects: [`${this.#root}>`],
      num_replicas: replicas,
      retention: "workqueue",
      max_msgs_per_subject: 1,
    };
    const info = await openStream(this.#api, this.name, config);
    if (info) settingsOf(info.config, FORMAT);
    return info;
  }

  /** Makes a consumer, and the stream, if they are missing. `replicas` are those of the topic. */
  async addConsumer(name: string, config: object, replicas: number): Promise<void> {
    if (await consumerInfo(this.#api, this.name, name)) return;
    await this.#info(replicas);
    await createConsumer(this.#api, this.name, name, config);
  }

  /** The sequence number that the next job will get. */
  async end(): Promise<number> {
    return ((await this.#info())?.state.last_seq ?? 0) + 1;
  }

  /** Discards a group's consumers, and its jobs that were stored before `end`. */
  async removeGroup(group: string, end = Number.MAX_SAFE_INTEGER): Promise<void> {
    if (!await this.#info()) return;
    const own = (await listConsumers(this.#api, this.name))
      .filter(({ config }) => config.description === JSON.stringify(group));
    await Promise.all(own.map(({ name }) => deleteConsumer(this.#api, this.name, name)));
    const filter = `${this.#root}${tokenOf(group)}.>`;
    // To the server, a purge before 1 is a purge of all.
    if (end > 1) await purgeBefore(this.#api, this.name, filter, end);
  }

  /** Stores a copy of a job, and returns its sequence number. */
  async put(subject: string, data: Uint8Array, fields: HeaderFields): Promise<number> {
    const { seq, error } = await this.#api.request<{ seq: number }>(subject, data, fields);
    if (error) throw new Refused(error);
    return seq;
  }

  async remove(sequence: number): Promise<void> {
    await deleteMessage(this.#api, this.name, sequence);
  }

  read(root: string, offset: number): Promise<StoredMessage | undefined> {
    return readMessage(this.#api, this.name, { last_by_subj: root + offset });
  }

  /** The offsets of a consumer's jobs in rising order, or of 100,000 of them if it has more. */
  async offsets(root: string): Promise<{ offsets: number[]; complete: boolean }> {
    const query = { subjects_filter: `${root}*` };
    const info = await openStream(this.#api, this.name, undefined, query);
    const offsets = Object.keys(info?.state.subjects ?? {}).map(lastNumberOf).sort((a, b) => a - b);
    return { offsets, complete: offsets.length >= (info?.total ?? 0) };
  }

  /** The offsets that a consumer's jobs lie between. `start` is 0 if they are too many to list. */
  async span(root: string): Promise<{ start: number; end: number }> {
    const { offsets, complete } = await this.offsets(root);
    return { start: complete ? offsets[0] ?? Infinity : 0, end: (offsets.at(-1) ?? -1) + 1 };
  }

  async delete(): Promise<void> {
    if (!await this.#info()) return;
    await this.#api.call(`STREAM.DELETE.${this.name}`, undefined, CODES.noStream);
  }
}
