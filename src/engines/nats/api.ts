// Requests to JetStream, which are repeated through an outage.

import { show } from "../../base/show.ts";
import { type Encoded, textOf } from "../codec/codec.ts";
import type { NatsMessage } from "./client.ts";
import {
  type ApiError,
  describeError,
  Refused,
  RETRY_FOR_MS,
  TRANSIENT,
  Unanswered,
} from "./errors.ts";
import type { HeaderFields, Link } from "./link.ts";

export const RETRY_DELAY_MS = 100;
/** How long to wait before asking again, when the server says that something is missing. */
export const CONFIRM_MS = 300;

export type ApiResponse<T> = T & { error?: ApiError };

/** Parses JetStream's reply. A status, which says that no one is there to answer, is none. */
export function responseOf<T>(reply: NatsMessage | undefined): ApiResponse<T> | undefined {
  if (reply === undefined || reply.headers?.code) return undefined;
  return JSON.parse(textOf(reply.data) || "{}");
}

const VERSIONS = new Intl.Collator("en", { numeric: true });

export function isBefore(version: string | undefined, other: string): boolean {
  return VERSIONS.compare(version ?? "0", other) < 0;
}

export class Api {
  readonly link: Link;
  readonly #domain: string | undefined;
  readonly #underWay = new Map<string, Promise<void>>();

  constructor(link: Link, domain: string | undefined) {
    this.link = link;
    this.#domain = domain;
  }

  /** JetStream's version, unless it is in another domain than the server that is connected. */
  get version(): string | undefined {
    return this.#domain === undefined ? this.link.info?.version : undefined;
  }

  subject(endpoint: string): string {
    return `$JS.${this.#domain === undefined ? "" : `${this.#domain}.`}API.${endpoint}`;
  }

  /** Runs `work`. Calls with the same `key` that come before it has ended share that one run. */
  coalesce(key: string, work: () => Promise<void>): Promise<void> {
    const underWay = this.#underWay;
    if (!underWay.has(key)) underWay.set(key, work().finally(() => underWay.delete(key)));
    return underWay.get(key)!;
  }

  /** Tries until JetStream answers, if only with an error. The request must be safe to repeat. */
  async request<T>(subject: string, data: Encoded, fields?: HeaderFields): Promise<ApiResponse<T>> {
    const { link } = this;
    const deadline = link.runningTime() + RETRY_FOR_MS;
    // All tries share it, so that a server that takes longer than the timeout is still heard.
    const replySubject = link.newReply();
    let said: string | undefined;
    while (true) {
      // The last try begins after the deadline, since one try can take all of the time.
      const lastTry = link.runningTime() > deadline;
      const reply = await link.request(subject, data, fields, replySubject);
      const response = responseOf<T>(reply);
      if (response?.error && TRANSIENT.includes(response.error.err_code)) {
        said = describeError(response.error);
      } else if (response) {
        return response;
      } else if (reply) {
        said = this.#explainNoResponders(subject);
      }
      if (lastTry) throw new Unanswered(said ?? link.complaint);
      await link.sleep(RETRY_DELAY_MS);
    }
  }

  /** Throws if waiting cannot help. */
  #explainNoResponders(subject: string): string {
    if (this.#domain !== undefined) return `nothing answers in the domain ${show(this.#domain)}`;
    const { info } = this.link;
    if (info === undefined || info.jetstream) return `nothing answers on ${show(subject)}`;
    throw new Error(
      'The NATS server has no JetStream: start it with -js, or give the "domain" that has it',
    );
  }

  /** Calls the JetStream API. Returns `undefined` if it refuses with a `tolerated` code. */
  async call<T>(endpoint: string, body?: object, ...tolerated: number[]): Promise<T | undefined> {
    const data = body ? JSON.stringify(body) : "";
    const response = await this.request<T>(this.subject(endpoint), data);
    if (response.error === undefined) return response;
    if (!tolerated.includes(response.error.err_code)) throw new Refused(response.error);
  }
}
