// One broker's use of a connection: messages, requests that time out, and the server's errors. It
// goes by real time, never a fake clock.

import { show } from "../../base/show.ts";
import { select } from "../../channel/select.ts";
import { brokerClosed } from "../../storage/errors.ts";
import { randomToken } from "../../storage/ids.ts";
import { bytesOf, type Encoded } from "../codec/codec.ts";
import type { NatsConnection, NatsHeaders, NatsMessage, NatsSubscription } from "./client.ts";
import { realNow, realTimeout } from "../clock/clock.ts";
import { Denied, RETRY_FOR_MS } from "./errors.ts";

/** How long the server has to answer a request that has reached it. */
const TIMEOUT_MS = 2000;
const POLL_MS = 250;
/** The highest `max_payload` that a server can have. */
const MAX_PAYLOAD = 64 * 2 ** 20;

export type HeaderFields = Record<string, string>;

interface PendingRequest {
  readonly subject: string;
  readonly sentAt: number;
  resolve(reply: NatsMessage | undefined): void;
  reject(error: Error): void;
}

/**
 * A loop over the client's `status()` cannot be ended until its next event, and would keep a closed
 * broker alive. So each connection has one loop, which brokers join and leave.
 */
const followers = new WeakMap<NatsConnection, Set<(error: Error) => void>>();

function errorListenersOf(connection: NatsConnection): Set<(error: Error) => void> {
  const known = followers.get(connection);
  if (known) return known;
  const listeners = new Set<(error: Error) => void>();
  followers.set(connection, listeners);
  (async () => {
    for await (const { error } of connection.status?.() ?? []) {
      if (error) listeners.forEach((listener) => listener(error));
    }
  })();
  return listeners;
}

export class Link {
  readonly #connection: NatsConnection;
  readonly #headers: () => NatsHeaders;
  readonly #inbox: string;
  /** By reply subject, oldest first. */
  readonly #pending = new Map<string, PendingRequest>();
  readonly #subscriptions = new Set<NatsSubscription>();
  readonly #closed = new AbortController();
  #info: NatsConnection["info"];
  #replies: NatsSubscription | undefined;
  #onDenied: ((error: Denied) => void) | undefined;
  #lastError: { text: string; at: number } | undefined;
  #timingOut = false;
  /** Since when requests have been waiting, and no message at all has come. */
  #silentSince: number | undefined;
  #count = 0;
  #ranFor = 0;
  #ranUntil = realNow();

  constructor(connection: NatsConnection, headers: () => NatsHeaders) {
    this.#connection = connection;
    this.#headers = headers;
    this.#inbox = `${connection.options?.inboxPrefix ?? "_INBOX"}.${randomToken()}`;
    this.#info = connection.info;
    errorListenersOf(connection).add(this.#onServerError);
  }

  /** What the server last said of itself. */
  get info(): NatsConnection["info"] {
    return this.#info = this.#connection.info ?? this.#info;
  }

  get maxPayload(): number {
    return this.info?.max_payload ?? MAX_PAYLOAD;
  }

  /** Differs each time that the client connects, and is unset in between. */
  get session(): string | undefined {
    const { info } = this.#connection;
    return info && `${info.server_id} ${info.client_id}`;
  }

  /** The error for any request, once the broker or the connection is closed. */
  get closedError(): Error | undefined {
    if (this.#closed.signal.aborted) return brokerClosed("use NATS");
    return this.#connection.isClosed() ? new Error("The NATS connection is closed") : undefined;
  }

  /** What the server has lately complained of, such as a limit on subscriptions. */
  get complaint(): string | undefined {
    const { text, at = -Infinity } = this.#lastError ?? {};
    return realNow() - at < 2 * RETRY_FOR_MS ? text : undefined;
  }

  /**
   * A clock for deadlines, which leaves out most of the time that this process was frozen. While a
   * request is pending, `sleep` reads it at least once a second, so only a freeze makes a long gap.
   */
  runningTime(): number {
    const now = realNow();
    this.#ranFor += Math.min(now - this.#ranUntil, TIMEOUT_MS);
    this.#ranUntil = now;
    return this.#ranFor;
  }

  /** `listener` also hears of what others who share the connection are denied. */
  onDenied(listener: (error: Denied) => void): void {
    this.#onDenied = listener;
  }

  readonly #onServerError = (error: Error & { operation?: string; subject?: string }): void => {
    if (error.operation === "publish") this.#deny(new Denied("publish", error.subject!));
    else if (!error.operation) this.#lastError = { text: show(error.message), at: realNow() };
  };

  #deny(error: Denied): void {
    const noReplies = error.subject === `${this.#inbox}.*`;
    if (noReplies) this.#replies = undefined;
    else this.#onDenied?.(error);
    for (const [reply, { subject, reject }] of this.#pending) {
      if (!noReplies && subject !== error.subject) continue;
      this.#pending.delete(reply);
      reject(error);
    }
  }

  /**
   * Resolves after `ms`, or as soon as `sooner` does or the broker closes. Under load it may take
   * one more turn of the event loop, so it is not for the path that every message takes.
   */
  async sleep(ms: number, sooner?: Promise<unknown>): Promise<void> {
    this.runningTime();
    const closed = this.#closed.signal;
    await select({ closed, sooner, elapsed: realTimeout(ms) }, { priority: true });
  }

  newInbox(): string {
    return `${this.#inbox}-${this.#count++}`;
  }

  /** A subject for the reply to a `request`. */
  newReply(): string {
    return `${this.#inbox}.${this.#count++}`;
  }

  /** The subscription ends with the broker, if not before. */
  subscribe(subject: string, onMessage: (message: NatsMessage) => void): NatsSubscription {
    const { closedError } = this;
    if (closedError) throw closedError;
    const forget = () => this.#subscriptions.delete(subscription);
    const subscription = this.#connection.subscribe(subject, {
      callback: (error, message) => {
        this.#silentSince = undefined;
        if (!error) onMessage(message);
        else if ("operation" in error && forget()) this.#deny(new Denied("subscribe", subject));
      },
    });
    this.#subscriptions.add(subscription);
    return {
      unsubscribe: () => {
        if (forget()) subscription.unsubscribe();
      },
      drain: () => subscription.drain().catch(() => {}).finally(forget),
    };
  }

  /** Throws if the client refuses the message. */
  send(subject: string, data: Encoded, fields?: HeaderFields, reply?: string): void {
    const options: { reply?: string; headers?: NatsHeaders } = reply ? { reply } : {};
    for (const name in fields) (options.headers ??= this.#headers()).set(name, fields[name]!);
    this.#connection.publish(subject, bytesOf(data), options);
  }

  /** Sends without knowing whether it arrives. */
  publish(subject: string, data: Encoded = "", reply?: string): void {
    try {
      this.send(subject, data, undefined, reply);
    } catch {
      // The connection is closed or closing, which the next request will report.
    }
  }

  /** Tries once. Resolves with `undefined` on a timeout, and rejects if it cannot be sent. */
  request(
    subject: string,
    data: Encoded,
    fields?: HeaderFields,
    reply: string = this.newReply(),
  ): Promise<NatsMessage | undefined> {
    return new Promise((resolve, reject) => {
      const { closedError } = this;
      if (closedError) throw closedError;
      this.#replies ??= this.subscribe(`${this.#inbox}.*`, (m) => this.#settle(m.subject, m));
      this.send(subject, data, fields, reply);
      this.#pending.set(reply, { subject, sentAt: realNow(), resolve, reject });
      if (!this.#timingOut) this.#timeOutRequests();
    });
  }

  #settle(reply: string, message: NatsMessage | undefined): void {
    this.#pending.get(reply)?.resolve(message);
    this.#pending.delete(reply);
  }

  /** To repeat a request that is only held up by a slow link would make the link slower still. */
  async #timeOutRequests(): Promise<void> {
    this.#timingOut = true;
    while (this.#pending.size > 0) {
      await this.sleep(POLL_MS);
      const now = realNow();
      const [oldest] = this.#pending.values();
      if (oldest === undefined || now - oldest.sentAt < TIMEOUT_MS / 2) continue;
      await this.flush();
      await this.sleep(TIMEOUT_MS / 2);
      for (const [reply, { sentAt }] of this.#pending) {
        if (now - sentAt >= TIMEOUT_MS / 2) this.#settle(reply, undefined);
      }
    }
    this.#timingOut = false;
  }

  /** Resolves once the server has all that was sent so far, or the link is down or long silent. */
  async flush(): Promise<void> {
    let waiting = !this.closedError;
    const stop = () => waiting = false;
    const pong = Promise.resolve(waiting && this.#connection.flush?.()).then(stop, stop);
    while (waiting && this.#connection.info && !this.closedError) {
      this.#silentSince ??= realNow();
      if (realNow() - this.#silentSince > RETRY_FOR_MS - TIMEOUT_MS) return;
      await this.sleep(POLL_MS, pong);
    }
    this.#silentSince = undefined;
  }

  /** Ends its sleeps, requests and subscriptions. The connection stays open. */
  close(): void {
    this.#closed.abort();
    errorListenersOf(this.#connection).delete(this.#onServerError);
    for (const reply of this.#pending.keys()) this.#settle(reply, undefined);
    for (const subscription of this.#subscriptions) subscription.unsubscribe();
    this.#subscriptions.clear();
  }
}
