// Sends dead letters back to their subscriptions, in this broker or another.
//
// A group may have members in several brokers, so a broker claims a letter before it redrives it.
// The claim names the broker's inbox, and holds for as long as that broker says that it does.

import type { LetterRef } from "../../storage/entry.ts";
import { textOf } from "../codec/codec.ts";
import type { NatsContext } from "./context.ts";
import { keyOfLetter, type NatsLetters } from "./letters.ts";

/** How long brokers have to say that they have a subscription. The others say nothing. */
export const ANSWER_MS = 500;
const YES = "1";

/** Resolves with where to send letters, if some broker has that subscription on `topic`. */
export async function findSubscription(
  { link, prefix }: NatsContext,
  name: string,
  topic: string,
): Promise<string | undefined> {
  const asked = link.request(`${prefix}.redrive`, JSON.stringify([name, topic]));
  const silence = link.flush().then(() => link.sleep(ANSWER_MS, asked.catch(() => {})));
  return (await Promise.race([asked, silence]))?.reply || undefined;
}

export class Redrives {
  readonly #context: NatsContext;
  readonly #letters: NatsLetters;
  /** Where this broker takes the keys of letters, and where it is asked about its claims. */
  readonly #inbox: string;
  readonly #claimInbox: string;
  /** The keys of the letters that it is claiming. */
  readonly #claiming = new Set<string>();
  #serving = false;

  constructor(context: NatsContext, letters: NatsLetters) {
    this.#context = context;
    this.#letters = letters;
    this.#inbox = context.link.newInbox();
    this.#claimInbox = context.link.newInbox();
  }

  /** Returns how many of the letters are now on their way. */
  async start(letters: readonly LetterRef[]): Promise<number> {
    const { host, link } = this.#context;
    const targetOf = ({ subscription, topic }: LetterRef) => JSON.stringify([subscription, topic]);
    const remote = letters.filter(({ subscription, topic }) => !host.reads(subscription, topic));
    const inboxes = new Map<string, string | undefined>();
    await Promise.all([...Map.groupBy(remote, targetOf)].map(async ([target, [first]]) => {
      inboxes.set(target, await findSubscription(this.#context, first!.subscription, first!.topic));
    }));
    let count = 0;
    for (const letter of letters) {
      const target = targetOf(letter);
      const inbox = inboxes.get(target);
      if (inbox !== undefined) {
        const reply = await link.request(inbox, keyOfLetter(letter));
        if (reply === undefined) inboxes.set(target, undefined);
        else if (textOf(reply.data) === YES) count++;
      } else if (await this.#redrive(letter)) {
        count++;
      }
    }
    return count;
  }

  /** Returns whether a subscription in this broker has taken the letter. */
  async #redrive(letter: LetterRef): Promise<boolean> {
    const { host, records } = this.#context;
    const key = keyOfLetter(letter);
    if (!host.reads(letter.subscription, letter.topic) || this.#holds(letter)) return false;
    this.#claiming.add(key);
    try {
      if (!await this.#claim(letter)) return false;
      // Another broker may have redriven it since it was found, and be done with it.
      const current = await this.#letters.lookUp(key);
      if (current === undefined) await records.remove(`claim.${key}`);
      return current !== undefined && this.#letters.isSame(letter, current) && host.redrive(letter);
    } finally {
      this.#claiming.delete(key);
    }
  }

  #holds(letter: LetterRef): boolean {
    const key = keyOfLetter(letter);
    return this.#claiming.has(key) || this.#context.host.redriving(letter) ||
      this.#letters.isDeleting(key);
  }

  async #claim(letter: LetterRef): Promise<boolean> {
    const { link, records } = this.#context;
    const key = `claim.${keyOfLetter(letter)}`;
    while (true) {
      const [claim, version] = await records.getVersion<{ inbox: string }>(key);
      if (claim && claim.inbox !== this.#claimInbox) {
        // If the broker is gone, the server answers for it. One that is silent may be only frozen.
        const reply = await link.request(claim.inbox, JSON.stringify(letter));
        if (reply === undefined || textOf(reply.data) === YES) return false;
      }
      // It rewrites even its own old claim, having perhaps just told a rival that it is done with it.
      if (await records.replace(key, { inbox: this.#claimInbox }, version)) return true;
    }
  }

  /** Answers other brokers from now on. */
  serve(): void {
    const { link, prefix, host } = this.#context;
    if (this.#serving || link.closedError) return;
    this.#serving = true;
    this.#answer(`${prefix}.redrive`, (target, reply) => {
      const [subscription, topic] = JSON.parse(target);
      if (host.reads(subscription, topic)) link.publish(reply, "", this.#inbox);
    });
    this.#answer(this.#inbox, async (key, reply) => {
      const letter = await this.#letters.lookUp(key);
      link.publish(reply, letter && await this.#redrive(letter) ? YES : "");
    });
    this.#answer(this.#claimInbox, (letter, reply) => {
      link.publish(reply, this.#holds(JSON.parse(letter)) ? YES : "");
    });
  }

  /** Anyone can publish on `subject`, so a malformed request is reported rather than thrown. */
  #answer(subject: string, handler: (request: string, reply: string) => unknown): void {
    const { link, scheduler } = this.#context;
    const handle = async (data: Uint8Array, reply: string) => await handler(textOf(data), reply);
    link.subscribe(subject, ({ data, reply }) => {
      if (reply) scheduler.run(handle(data, reply));
    });
  }
}
