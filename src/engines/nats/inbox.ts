import { RESOLVED } from "../../base/pace.ts";
import type { Api } from "./api.ts";
import type { NatsMessage, NatsSubscription } from "./client.ts";

/** Long enough for a message that the server is about to send. */
const LINGER_MS = 50;

/**
 * The subject on which the answers to pulls come. The server forgets a pull whose inbox no one
 * listens on, but a message that it sends at that very moment is lost until its ack wait is over.
 * So an inbox closes only once it has a message, since a partition has only one out, or once none
 * has come for a while.
 */
export class Inbox {
  readonly subject: string;
  readonly #api: Api;
  readonly #subscription: NatsSubscription;
  /** Set once `close` is called, and resolves when nothing more will come. */
  #closing: Promise<unknown> | undefined;
  #arrival: PromiseWithResolvers<void> | undefined;

  constructor(
    api: Api,
    onMessage: (message: NatsMessage, closing: Promise<unknown> | undefined) => void,
  ) {
    this.#api = api;
    this.subject = api.newInbox();
    this.#subscription = api.subscribe(this.subject, (message) => {
      this.#arrival?.resolve();
      onMessage(message, this.#closing);
    });
  }

  /**
   * `fetchInfo` asks for the consumer's state, which makes the server drop the pull at once. A 2.9
   * server that finds a dead pull only as it redelivers a message stalls for the ack wait.
   */
  close(expectsMessage: boolean, fetchInfo: () => Promise<unknown>): Promise<unknown> {
    this.#arrival = Promise.withResolvers();
    const quiet = expectsMessage ? this.#api.sleep(LINGER_MS, this.#arrival.promise) : RESOLVED;
    this.#closing = quiet.then(() => this.#subscription.drain()).then(fetchInfo).catch(() => {});
    return this.#closing;
  }
}
