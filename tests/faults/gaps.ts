// The part of the ledger that says what a lone subscription may miss. Out of touch for 10 s, it
// may fail, and its process then subscribes again from the latest message.

/** A little under 10 s, since reconnecting adds to a fault. */
const LONG_MS = 8000;
/** It finds out only once it is back in touch, with a call that may be retried for this long. */
const NOTICE_MS = 15_000;

function explains({ target, effect, start, end }, { client, time }) {
  const touched = (target === client || target === "cluster") && effect !== "slow";
  return touched && Math.min(end, time) - start >= LONG_MS && time <= end + NOTICE_MS;
}

/** Returns one gap for each such failure. */
export function gapsOf(records, faults) {
  return records.filter(({ type }) => type === "missed").map((failure) => {
    const own = records.filter(({ client }) => client === failure.client);
    const before = own.slice(0, own.indexOf(failure));
    const after = own.slice(before.length);
    const readyAt = after.find(({ type }) => type === "ready")?.time ?? Infinity;
    const inPartition = (type, partition) => (one) =>
      one.type === type && one.partition === partition;
    return {
      time: failure.time,
      allowed: faults.some((fault) => explains(fault, failure)),
      /** Whether a message lies between the two subscriptions, and was not owed to the second. */
      covers({ partition, offset }, sentAt) {
        const last = before.findLast(inPartition("handled", partition))?.offset ?? -1;
        const first = after.find(inPartition("began", partition))?.offset ?? Infinity;
        return last < offset && offset < first && sentAt <= readyAt;
      },
    };
  });
}
