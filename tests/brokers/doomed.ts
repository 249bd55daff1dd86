// What a broker does on the topic "t" before it is lost. It may be in another thread, so the calls
// take and return plain data. A rig adds `lose()`, and a disposer.

import { never, realDelay } from "../support/waiting.ts";

/** `die` ends the broker at once, and makes the call that is under way return its argument. */
export function actionsOf(broker, die) {
  let member;
  let inHand;
  return {
    subscribe(options) {
      member = broker.subscribe("t", options);
    },
    async receive() {
      inHand = await member.receive();
      return { ...inHand };
    },
    nack: (options) => inHand.nack("no", options),
    stats: () => broker.stats(),

    /** Resolves once `count` handlers are running, none of which ever returns. */
    hold: (count, options) =>
      new Promise((resolve) => {
        broker.subscribe("t", () => {
          if (--count === 0) resolve();
          return never();
        }, options);
      }),

    /** Dies of the payload "killer". Resolves with the payloads that were done by then. */
    workUntilKilled: (options) =>
      new Promise((resolve) => {
        const done = [];
        broker.subscribe("t", async ({ payload }) => {
          await realDelay(50);
          if (payload === "killer") resolve(die([...done]));
          await realDelay(50);
          done.push(payload);
        }, options);
      }),
  };
}
