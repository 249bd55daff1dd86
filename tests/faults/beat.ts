// Where and when the schedulers work.

/** The topic of the scheduled messages and the idempotency keys. */
export const LATER = "later";
/** Most of their work falls on multiples of this, so that a fault can be aimed at it. */
export const BEAT_MS = 1000;
