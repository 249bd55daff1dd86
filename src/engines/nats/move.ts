// The server cannot move a consumer, so a seek deletes a group's and makes them anew. In between,
// a consumer like that of a lone subscription keeps the messages from being purged.

import type { GroupSpec } from "../../storage/engine.ts";
import { tellBrokers } from "./brokers.ts";
import { groupConsumerName, mapFew, setUpGroupConsumer } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { Refused } from "./errors.ts";
import { attemptsKey } from "./format.ts";
import { createConsumer, deleteConsumer } from "./jetstream.ts";
import { TopicStream } from "./stream.ts";

/** Where a group goes on one topic. */
export interface Move {
  readonly topic: string;
  readonly epoch: string;
  /** By partition. */
  readonly offsets: readonly number[];
}

/**
 * It stops once `isOwn` says no, and whoever has taken over starts it again. If the server
 * allows no more consumers, the group stays where it is, and this returns that refusal.
 */
export async function moveConsumers(
  context: NatsContext,
  group: Pick<GroupSpec, "name" | "order">,
  moves: readonly Move[],
  isOwn: () => Promise<unknown>,
): Promise<Refused | undefined> {
  const { api, records } = context;
  const { name } = group;
  const topics = await mapFew(moves, async ({ topic, epoch, offsets }) => {
    const stream = new TopicStream(context, topic);
    const state = await stream.fetchState();
    const places = offsets.map((offset, index) => ({ stream, epoch, index, offset }));
    return { stream, state, places: state?.epoch === epoch ? places : [] };
  });
  const all = topics.flatMap(({ places }) => places);
  const deleteHolds = () =>
    mapFew(all, (at) => deleteConsumer(api, at.stream.name, groupConsumerName(name, at, "s")));
  if (!await isOwn()) return;
  try {
    await mapFew(
      all,
      (at) =>
        createConsumer(api, at.stream.name, groupConsumerName(name, at, "s"), {
          description: JSON.stringify(name),
          filter_subject: at.stream.subject(at.index),
          ack_policy: "explicit",
          deliver_policy: "by_start_sequence",
          opt_start_seq: at.offset + 1,
        }),
    );
  } catch (error) {
    if (!(error instanceof Refused)) throw error;
    await deleteHolds();
    return error;
  }
  await tellBrokers(context, name);
  for (const topic of topics) {
    const { stream, places } = topic;
    if (places.length === 0) continue;
    // Read first, so that a broker that is held up from here on discards no job from after the seek.
    const jobsEnd = await stream.waiting.end();
    if (!await isOwn()) return;
    await mapFew(places, async (at) => {
      if (await isOwn()) await deleteConsumer(api, stream.name, groupConsumerName(name, at));
    });
    if (await isOwn()) await stream.waiting.removeGroup(name, jobsEnd);
    if (await isOwn()) await records.remove(attemptsKey(stream.token, name, "*"));
    // Even if another has taken over, since a deletion may have come late.
    await mapFew(places, (at) => setUpGroupConsumer(api, topic, group, at, undefined, at.offset));
  }
  if (await isOwn()) await deleteHolds();
}
