// What the records say of each life of a client: when it was subscribed, and how it ended.

export const GROUPS = ["ordered", "keyed", "unordered"];

/**
 * Returns `{ role, ready, closing, closed, killed, last }` by life. Each is a time but the role, and
 * what did not happen is at `Infinity`. `killed` is a little before the death, and a thread may log
 * after it: `last` is the latest time at which it is known to have been alive.
 */
export function livesOf(records) {
  const lives = new Map();
  const never = { ready: Infinity, closing: Infinity, closed: Infinity, killed: Infinity };
  for (const { life: name, type, time, role } of records) {
    if (name === undefined) continue;
    if (!lives.has(name)) lives.set(name, { ...never, name, role, last: time });
    const life = lives.get(name);
    life.role ??= role;
    if (type in never) life[type] = Math.min(life[type], time);
    // A dead thread is noted as killed once more if its host is, so only the first time counts.
    if (type !== "killed") life.last = Math.max(life.last, time);
  }
  for (const life of lives.values()) {
    // The run ends a client that has closed its broker, and that is no crash.
    if (life.closed < Infinity) life.killed = Infinity;
    if (life.killed < Infinity) life.last = Math.max(life.last, life.killed);
  }
  return lives;
}
