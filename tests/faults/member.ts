// A client that reads the topic, in a group or alone, and logs each attempt and how it ends.

import { seeded } from "../support/data.ts";
import { realDelay } from "../support/waiting.ts";
import { broker, leave } from "./client.ts";
import { log, nextCommand, settings } from "./contact.ts";

const OPTIONS = {
  ordered: { group: "ordered" },
  keyed: { group: "keyed", order: "key" },
  unordered: { group: "unordered", order: "none" },
  lone: {},
};

const { role, engine } = settings;
const random = seeded(settings.seed);

/** On SQLite a kill may spend an attempt of what is in hand, and kills are many. */
const retry = engine === "sqlite"
  ? { maxAttempts: 100, minTimeout: 20, maxTimeout: 50 }
  : { maxAttempts: 5, minTimeout: 20 };

/**
 * Returns how long an attempt takes. On SQLite, many have to last for two brokers to be caught at
 * one partition, and none so long that it passes for a slow takeover.
 */
function drawWork(quirk) {
  if (engine === "sqlite") return quirk === "slow" ? 100 : Math.max(0, random.below(12) - 8);
  return role === "unordered" && quirk === "slow" ? 1000 + random.below(2000) : 0;
}

async function handle({ id, partition, offset, key, payload, attempt, headers: { quirk }, nack }) {
  const fields = { role, payload, id, partition, offset, key, attempt };
  log("began", fields);
  if (quirk === "fail" && attempt === 1) {
    log("failed", fields);
    throw new Error("A first attempt that is meant to fail");
  }
  if (role === "unordered" && quirk === "put off" && attempt === 1) {
    log("failed", fields);
    return nack(new Error("A long backoff"), { delay: 2000 + random.below(2000) });
  }
  const work = drawWork(quirk);
  if (work > 0) await realDelay(work);
  log("handled", fields);
}

async function subscribe() {
  const subscription = broker.subscribe("t", handle, { ...OPTIONS[role], retry });
  subscription.ready.then(() => log("ready", { role }), () => {});
  const error = await subscription.finished.then(() => undefined, (error) => error);
  if (!error && broker.closing) return;
  const message = error?.message ?? "It ended";
  const missed = engine === "nats" && role === "lone" &&
    message.includes("may have missed messages");
  log(missed ? "missed" : "ended", { message });
  if (missed) await subscribe();
}

subscribe();
await nextCommand();
// A group's backlog waits for the other members, and a lone subscription's would be dropped.
await leave({ drain: role === "lone" });
