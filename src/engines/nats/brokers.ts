// Asks the brokers that read a group. Each has a record with its inbox. If it is gone the server
// answers in its place, and the record is removed.

import { textOf } from "../codec/codec.ts";
import { realNow } from "../clock/clock.ts";
import { ACK_WAIT_MS } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { tokenOf } from "./format.ts";
import { ANSWER_MS } from "./redrives.ts";

/** The request that has a broker read the group's record before it answers. */
export const SYNC = "sync";
/** The answer of a broker that has members. */
export const HAS_MEMBERS = "1";

export function brokerKey(group: string, token: string): string {
  return `broker.${tokenOf(group)}.${token}`;
}

/** Returns each other broker's answer, or `undefined` for one that is silent for `patience`. */
async function ask(
  { link, records, memberships }: NatsContext,
  group: string,
  request: string,
  patience: number,
): Promise<(string | undefined)[]> {
  const askOne = async (inbox: string, version: number) => {
    const deadline = realNow() + patience;
    const subject = link.newReply();
    while (realNow() < deadline) {
      const asked = link.request(inbox, request, undefined, subject);
      const silence = link.sleep(deadline - realNow(), asked.catch(() => {}));
      const reply = await Promise.race([asked, silence]);
      if (reply?.headers?.code) await records.delete(version);
      if (reply) return textOf(reply.data);
    }
  };
  const others: [string, number][] = [];
  for await (const [{ inbox }, version] of records.scan<{ inbox: string }>(brokerKey(group, "*"))) {
    if (inbox !== memberships.get(group)?.inbox) others.push([inbox, version]);
  }
  return await Promise.all(others.map(([inbox, version]) => askOne(inbox, version)));
}

/** How many other brokers have members. One that is silent may be frozen, and counts. */
export async function countBrokers(context: NatsContext, group: string): Promise<number> {
  const answers = await ask(context, group, "", ANSWER_MS);
  return answers.filter((answer) => answer === undefined || answer === HAS_MEMBERS).length;
}

/** Resolves once every broker goes by the group's record, or has been silent for the ack wait. */
export async function tellBrokers(context: NatsContext, group: string): Promise<void> {
  await Promise.all([
    context.memberships.get(group)?.sync(),
    ask(context, group, SYNC, ACK_WAIT_MS),
  ]);
}
