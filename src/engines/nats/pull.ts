// The server forgets a pull whose inbox no one listens on, but a message that it sends at that very
// moment is lost until its ack wait is over. So an inbox closes only after a pause, or once all that
// can come has come.

import { RESOLVED } from "../../base/pace.ts";
import { show } from "../../base/show.ts";
import type { NatsMessage, NatsSubscription } from "./client.ts";
import { realNow } from "../clock/clock.ts";
import type { NatsContext } from "./context.ts";
import { RETRY_FOR_MS } from "./errors.ts";
import { type ConsumerInfo, consumerInfo, NANOS_PER_MS } from "./jetstream.ts";

const EXPIRY_MS = 3000;
/** The status with which the server says that a pull has expired. */
const EXPIRED = 408;
/** Long enough for a message that the server is about to send. */
const LINGER_MS = 50;

interface PullListener {
  /**
   * The server sent `message` no later than `sentBy`. `closing` is given if the pull has been
   * withdrawn, and resolves once no more can come of it.
   */
  message(message: NatsMessage, sentBy: number, closing: Promise<unknown> | undefined): void;
  expired(): void;
}

interface Inbox {
  readonly subject: string;
  readonly subscription: NatsSubscription;
  closing?: Promise<unknown>;
  onArrival?: () => void;
}

/** Asks one consumer for messages, a pull at a time. */
export class Pull {
  readonly #context: NatsContext;
  readonly #stream: string;
  readonly #consumer: string;
  readonly #subject: string;
  readonly #listener: PullListener;
  #inbox: Inbox | undefined;
  /** How many more messages the pull may bring, and by when it should have ended. */
  #remaining = 0;
  #deadline = 0;
  #maxBatch = Infinity;
  /** The status that ended the pull, if that was no expiry. */
  #status: string | undefined;
  /** Since when no pull has brought a message or expired. */
  #failingSince: number | undefined;

  constructor(context: NatsContext, stream: string, consumer: string, listener: PullListener) {
    this.#context = context;
    this.#stream = stream;
    this.#consumer = consumer;
    this.#subject = context.api.subject(`CONSUMER.MSG.NEXT.${stream}.${consumer}`);
    this.#listener = listener;
  }

  get open(): boolean {
    return this.#remaining > 0;
  }

  /** Whether it was refused or is overdue. It stays open until `retry`. */
  failed(now: number): boolean {
    return this.open && (this.#status !== undefined || now > this.#deadline);
  }

  fetchInfo(): Promise<ConsumerInfo | undefined> {
    return consumerInfo(this.#context.api, this.#stream, this.#consumer);
  }

  /** Keeps to the limit that the consumer has. */
  configure({ config }: ConsumerInfo): void {
    this.#maxBatch = config.max_batch ?? Infinity;
  }

  send(count: number): void {
    const { link } = this.#context;
    this.#remaining = Math.min(count, this.#maxBatch);
    this.#deadline = realNow() + EXPIRY_MS + 1000;
    this.#status = undefined;
    if (link.closedError) return; // A tick will report it.
    try {
      this.#inbox ??= this.#openInbox();
    } catch {
      return; // The connection is closing.
    }
    const request = `{"batch":${this.#remaining},"expires":${EXPIRY_MS * NANOS_PER_MS}}`;
    link.publish(this.#subject, request, this.#inbox.subject);
  }

  #openInbox(): Inbox {
    const { link } = this.#context;
    const subject = link.newInbox();
    const inbox: Inbox = {
      subject,
      subscription: link.subscribe(subject, (m) => this.#on(m, inbox)),
    };
    return inbox;
  }

  #on(message: NatsMessage, { closing, onArrival }: Inbox): void {
    onArrival?.();
    const code = message.headers?.code;
    if (code && closing) return;
    if (code && code !== EXPIRED) {
      this.#status = `${code} ${show(message.headers.description || "no responders")}`;
      return;
    }
    this.#failingSince = undefined;
    if (!closing) this.#remaining = code ? 0 : this.#remaining - 1;
    if (code) this.#listener.expired();
    else this.#listener.message(message, Math.min(realNow(), this.#deadline), closing);
  }

  /** The pull has failed, though the consumer is there. Allows another, and reports a long run. */
  retry(): void {
    const { link, scheduler } = this.#context;
    this.#remaining = 0;
    this.#failingSince ??= realNow();
    if (realNow() - this.#failingSince < RETRY_FOR_MS) return;
    const said = this.#status ?? link.complaint ?? "nothing";
    const problem = `NATS has served no pull for ${RETRY_FOR_MS / 1000} s`;
    scheduler.report(new Error(`${problem} on ${show(this.#subject)}. The server said: ${said}`));
  }

  /**
   * Resolves once no more can come, if any could. `atMost` is how many the consumer may yet send.
   * It ends by asking for the consumer's state, which makes the server drop the pull at once. A 2.9
   * server that finds a dead pull only as it redelivers a message stalls for the ack wait.
   */
  withdraw(atMost = Infinity): Promise<unknown> | undefined {
    const inbox = this.#inbox;
    let expected = Math.min(atMost, this.#remaining);
    this.#inbox = undefined;
    this.#remaining = 0;
    this.#failingSince = undefined;
    if (inbox === undefined) return undefined;
    const arrival = new Promise<void>((resolve) => {
      inbox.onArrival = () => --expected === 0 && resolve();
    });
    const quiet = expected > 0 ? this.#context.link.sleep(LINGER_MS, arrival) : RESOLVED;
    const drained = quiet.then(() => inbox.subscription.drain());
    return inbox.closing = drained.then(() => this.fetchInfo()).catch(() => {});
  }
}
