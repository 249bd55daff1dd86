import type { Api } from "./api.ts";
import type { NatsMessage, NatsSubscription } from "./client.ts";

/** Long enough for a message that the server is about to send. */
const LINGER_MS = 50;

/**
 * Where the answers to pulls come. The server forgets a pull whose inbox no one listens on, but a
 * message that it sends at that very moment is lost until its ack wait is over. So an inbox closes
 * once it has a message, since a partition has only one out, or once none has come for a while.
 */
export class Inbox {
  readonly subject: string;
  /** Set once it is closing, and resolves when nothing more will come. */
  closed: Promise<unknown> | undefined;
  readonly #api: Api;
  readonly #subscription: NatsSubscription;
  #arrived: (() => void) | undefined;

  constructor(api: Api, onMessage: (message: NatsMessage, inbox: Inbox) => void) {
    this.#api = api;
    this.subject = api.newInbox();
    this.#subscription = api.subscribe(this.subject, (message) => {
      this.#arrived?.();
      onMessage(message, this);
    });
  }

  /**
   * `look` asks for the consumer's state, which makes the server drop the pull now. A 2.9 server
   * that finds it only as it redelivers a message stalls for the ack wait.
   */
  close(expecting: boolean, look: () => Promise<unknown>): Promise<unknown> {
    const arrival = new Promise<void>((resolve) => this.#arrived = resolve);
    const quiet = expecting ? this.#api.sleep(LINGER_MS, arrival) : Promise.resolve();
    return this.closed = quiet.then(() => this.#subscription.drain()).then(look).catch(() => {});
  }
}
