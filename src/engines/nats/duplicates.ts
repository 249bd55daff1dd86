// What it means when the server already has the id that a message has brought.

import { duplicateOf } from "../../storage/entry.ts";
import { CODES, isRefusal, Refused } from "./errors.ts";
import type { NatsEntry, Outcome, Outgoing, Parcel } from "./round.ts";
import type { NatsTopic } from "./topic.ts";

/**
 * Settles those of `messages` whose ids the server has, at `offsets`, and returns the rest. They
 * `mayBeOwn` if an earlier try may have stored them. If this rejects, none is settled.
 */
export async function settleDuplicates(
  { keys, producer }: NatsTopic,
  messages: readonly Outgoing[],
  offsets: readonly (number | undefined)[],
  mayBeOwn: boolean,
): Promise<Outgoing[]> {
  const verdicts = await Promise.all(messages.map((outgoing, index) => {
    const entry: NatsEntry = outgoing.publish.entry;
    const offset = offsets[index];
    if (offset === undefined) return undefined;
    if (entry.keyHash !== undefined) return keys.resolveDuplicate(outgoing, offset, mayBeOwn);
    return mayBeOwn ? "own" : duplicateOf(entry); // It was scheduled, and no one reads its receipt.
  }));
  const rest: Outgoing[] = [];
  for (const [index, outgoing] of messages.entries()) {
    const verdict = verdicts[index];
    if (verdict === "own") producer.stored(outgoing, offsets[index]!);
    else if (verdict) producer.repeated(outgoing, verdict);
    else rest.push(outgoing);
  }
  return rest;
}

/** Settles the duplicates that a try's `outcome` was due to, if any. Never rejects. */
export async function checkForDuplicates(
  topic: NatsTopic,
  parcel: Parcel,
  outcome: Outcome,
  batches: boolean,
): Promise<Outcome> {
  const { messages, inDoubt } = parcel;
  const refused = outcome.kind === "refused" && outcome.error instanceof Refused;
  // With one replica, a batch that runs out of storage may be stored in part.
  const mayBeTorn = refused && !isRefusal(outcome.error, CODES.duplicateBatch);
  try {
    let offsets: (number | undefined)[] = [];
    if (outcome.kind === "stored" && outcome.duplicate) {
      offsets = [outcome.end - 1];
    } else if (batches && (refused || (outcome.kind === "full" && inDoubt))) {
      offsets = await parcel.probeEach(); // A refusal does not say which they are.
    }
    if (offsets.every((offset) => offset === undefined)) return outcome;
    const rest = await settleDuplicates(topic, messages, offsets, inDoubt || mayBeTorn);
    return { kind: "duplicates", rest };
  } catch (error) {
    return { kind: "torn", error };
  }
}
