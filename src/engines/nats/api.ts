// Requests to the server, with timeouts and retries. They go by real time, never a fake clock.

import type { Cancel } from "../../base/queue.ts";
import { show } from "../../base/show.ts";
import { select } from "../../channel/select.ts";
import { brokerClosed } from "../../storage/errors.ts";
import { randomToken } from "../../storage/ids.ts";
import { bytesOf, type Encoded, textOf } from "../codec/codec.ts";
import type { NatsConnection, NatsHeaders, NatsMessage, NatsSubscription } from "./client.ts";
import { realNow, realTimeout, startRealTimer } from "./clock.ts";

const TIMEOUT_MS = 2000;
/** How long to keep trying. A cluster takes up to 10 s to replace a leader. */
export const RETRY_FOR_MS = 15_000;
export const RETRY_DELAY_MS = 100;

/** JetStream's `err_code`s. */
export const CODES = {
  noConsumer: 10014,
  noMessage: 10037,
  streamExists: 10058,
  noStream: 10059,
  wrongLastId: 10070,
  wrongLastSequence: 10071,
  storeFailed: 10077,
  idInProcess: 10158,
  sequenceInProcess: 10164,
} as const;

/** How long to wait before asking again, when the server says that something is missing. */
export const CONFIRM_MS = 300;

/** The codes that are worth a retry: JetStream is unavailable, offline, or overloaded. */
const TRANSIENT = [10008, 10118, 10163, 10167];

export interface ApiError {
  err_code: number;
  description: string;
}

export type ApiResponse<T> = T & { error?: ApiError };
export type HeaderFields = Record<string, string>;

/** JetStream has answered a request with an error. */
export class Refused extends Error {
  constructor({ err_code, description }: ApiError) {
    super(`NATS refused: ${show(description)} (code ${err_code})`);
  }
}

export function unanswered(): Error {
  return new Error(`NATS JetStream did not answer for ${RETRY_FOR_MS / 1000} s`);
}

/** Parses JetStream's reply. Returns `undefined` if there is none, or its error is transient. */
export function responseOf<T>(reply: NatsMessage | undefined): ApiResponse<T> | undefined {
  if (reply === undefined || reply.headers?.code) return undefined;
  const response: ApiResponse<T> = JSON.parse(textOf(reply.data) || "{}");
  return response.error && TRANSIENT.includes(response.error.err_code) ? undefined : response;
}

interface PendingRequest {
  readonly deadline: number;
  resolve(reply: NatsMessage | undefined): void;
}

export class Api {
  readonly #connection: NatsConnection;
  readonly #headers: () => NatsHeaders;
  readonly #inbox = `_INBOX.${randomToken()}`;
  /** By reply subject, oldest first. They share one timer. */
  readonly #pending = new Map<string, PendingRequest>();
  readonly #subscriptions = new Set<NatsSubscription>();
  readonly #closed = new AbortController();
  #replies: NatsSubscription | undefined;
  #timer: Cancel | undefined;
  #count = 0;

  constructor(connection: NatsConnection, headers: () => NatsHeaders) {
    this.#connection = connection;
    this.#headers = headers;
  }

  get maxPayload(): number {
    return this.#connection.info?.max_payload ?? 2 ** 20;
  }

  /** The error for any request, once the broker or the connection is closed. */
  get closedError(): Error | undefined {
    if (this.#closed.signal.aborted) return brokerClosed("use NATS");
    return this.#connection.isClosed() ? new Error("The NATS connection is closed") : undefined;
  }

  /**
   * Resolves after `ms`, or as soon as `sooner` does or the broker closes. Under load it may take
   * one more turn of the event loop, so it is not for the path that every message takes.
   */
  async sleep(ms: number, sooner?: Promise<unknown>): Promise<void> {
    const closed = this.#closed.signal;
    await select({ closed, sooner, elapsed: realTimeout(ms) }, { priority: true });
  }

  newInbox(): string {
    return `${this.#inbox}-${this.#count++}`;
  }

  /** The subscription ends with the broker, if not before. */
  subscribe(subject: string, onMessage: (message: NatsMessage) => void): NatsSubscription {
    const { closedError } = this;
    if (closedError) throw closedError;
    const subscription = this.#connection.subscribe(subject, {
      callback: (error, message) => {
        if (!error) onMessage(message);
      },
    });
    const forget = () => this.#subscriptions.delete(subscription);
    this.#subscriptions.add(subscription);
    return {
      unsubscribe: () => {
        if (forget()) subscription.unsubscribe();
      },
      drain: () => subscription.drain().catch(() => {}).finally(forget),
    };
  }

  /** Sends without knowing whether it arrives. */
  publish(subject: string, data: Encoded = "", reply?: string): void {
    try {
      this.#connection.publish(subject, bytesOf(data), reply === undefined ? {} : { reply });
    } catch {
      // The connection is closed or closing, which the next request will report.
    }
  }

  /** Tries once. Resolves with `undefined` on a timeout, and throws if it cannot be sent. */
  request(subject: string, data: Encoded, fields?: HeaderFields): Promise<NatsMessage | undefined> {
    const { closedError } = this;
    if (closedError) throw closedError;
    this.#replies ??= this.subscribe(
      `${this.#inbox}.*`,
      (reply) => this.#settle(reply.subject, reply),
    );
    const reply = `${this.#inbox}.${this.#count++}`;
    const headers = fields && this.#headers();
    for (const name in fields) headers!.set(name, fields[name]!);
    this.#connection.publish(subject, bytesOf(data), headers ? { reply, headers } : { reply });
    this.#timer ??= startRealTimer(TIMEOUT_MS, () => this.#expire());
    const deadline = realNow() + TIMEOUT_MS;
    return new Promise((resolve) => this.#pending.set(reply, { deadline, resolve }));
  }

  #settle(subject: string, reply: NatsMessage | undefined): void {
    this.#pending.get(subject)?.resolve(reply);
    this.#pending.delete(subject);
  }

  #expire(): void {
    const now = realNow();
    this.#timer = undefined;
    for (const [subject, { deadline }] of this.#pending) {
      if (deadline > now) {
        this.#timer = startRealTimer(deadline - now, () => this.#expire());
        return;
      }
      this.#settle(subject, undefined);
    }
  }

  /** Tries until JetStream answers, if only with an error. The request must be safe to repeat. */
  async requestWithRetry<T>(
    subject: string,
    data: Encoded,
    fields?: HeaderFields,
  ): Promise<ApiResponse<T>> {
    let deadline: number | undefined;
    while (true) {
      const reply = await this.request(subject, data, fields);
      const response = responseOf<T>(reply);
      if (response) return response;
      const { info } = this.#connection;
      if (reply && info && !info.jetstream) {
        throw new Error("The NATS server has no JetStream: start it with -js");
      }
      // If the first try timed out, the wait for it counts too.
      deadline ??= realNow() + RETRY_FOR_MS - (reply ? 0 : TIMEOUT_MS);
      if (realNow() > deadline) throw unanswered();
      await this.sleep(RETRY_DELAY_MS);
    }
  }

  /** Calls the JetStream API. Returns `undefined` if it refuses with a `tolerated` code. */
  async call<T>(endpoint: string, body?: object, ...tolerated: number[]): Promise<T | undefined> {
    const data = body ? JSON.stringify(body) : "";
    const response = await this.requestWithRetry<T>(`$JS.API.${endpoint}`, data);
    if (response.error === undefined) return response;
    if (!tolerated.includes(response.error.err_code)) throw new Refused(response.error);
  }

  /** Ends its sleeps, requests and subscriptions. The connection stays open. */
  close(): void {
    this.#closed.abort();
    this.#timer?.cancel();
    for (const subject of this.#pending.keys()) this.#settle(subject, undefined);
    for (const subscription of this.#subscriptions) subscription.unsubscribe();
    this.#subscriptions.clear();
  }
}
