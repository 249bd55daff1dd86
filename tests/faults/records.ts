// Ways to pick records out of a run's logs. A record is `{ time, client, life, type, … }`, and each
// client's are in the order in which it wrote them. A client has a new `life` at each start.

export const ofType = (records, ...types) => records.filter(({ type }) => types.includes(type));
export const payloadsOf = (records) => new Set(records.map(({ payload }) => payload));
export const byPayload = (records) => new Map(records.map((record) => [record.payload, record]));

/** A group outlives its members, and a lone subscription ends with its broker. */
export const subscriptionOf = ({ role, life }) => role === "lone" ? life : role;

/** Within a millisecond, a client's own order stands, since the sort is stable. */
export const oldestFirst = (records) => records.toSorted((a, b) => a.time - b.time);
