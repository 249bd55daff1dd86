// Each job has an ack of its own. They go out several at a time, since the client makes a system call
// for whatever it is given between two awaits.

import { ACK, type NatsCursor } from "./cursor.ts";

/** The most that wait for the event loop's next turn. */
const MAX_UNSENT = 64;
/** About how many are kept until they are confirmed. */
const MAX_KEPT = 1024;

/** The acks to one consumer. Those that may have been lost are sent again, to spare a repeat. */
export class Acks {
  readonly #cursor: NatsCursor;
  readonly #unsent: string[] = [];
  readonly #unconfirmed: string[] = [];
  /** The client's session when the oldest of those was sent. */
  #session: string | undefined;

  constructor(cursor: NatsCursor) {
    this.#cursor = cursor;
  }

  /** Whether the client has reconnected since it sent some. */
  get interrupted(): boolean {
    return this.#unconfirmed.length > 0 &&
      this.#cursor.topic.context.link.session !== this.#session;
  }

  add(subject: string): void {
    const count = this.#unsent.push(subject);
    if (count === MAX_UNSENT) this.#send();
    else if (count === 1) this.#cursor.topic.context.host.nextTurn().then(() => this.#send());
  }

  #send(): void {
    const { link } = this.#cursor.topic.context;
    if (this.#unconfirmed.length === 0) this.#session = link.session;
    for (const subject of this.#unsent) link.publish(subject, ACK);
    this.#unconfirmed.push(...this.#unsent.splice(0));
    if (this.#unconfirmed.length > 2 * MAX_KEPT) this.#unconfirmed.splice(0, MAX_KEPT);
  }

  repeat(): void {
    this.#unsent.unshift(...this.#unconfirmed.splice(0));
    this.#send();
  }

  /** A consumer takes acks in order, so it is enough to have the last confirmed. Never rejects. */
  async flush(): Promise<void> {
    this.#send();
    const last = this.#unconfirmed.at(-1);
    if (last === undefined) return;
    if (!await this.#cursor.confirm(last) || this.interrupted) this.repeat();
    else this.#unconfirmed.splice(0, this.#unconfirmed.lastIndexOf(last) + 1);
  }
}
