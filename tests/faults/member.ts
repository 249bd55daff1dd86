// A process that reads the topic, in a group or alone, and logs each attempt and how it ends.

import { seeded } from "../support/data.ts";
import { realDelay } from "../support/waiting.ts";
import { broker, log, nextCommand, settings } from "./client.ts";

const OPTIONS = {
  ordered: { group: "ordered" },
  unordered: { group: "unordered", order: "none" },
  lone: {},
};

const { role } = settings;
const random = seeded(settings.seed);

async function handle({ id, partition, offset, payload, attempt, headers: { quirk }, nack }) {
  const fields = { role, payload, id, partition, offset, attempt };
  log("began", fields);
  if (quirk === "fail" && attempt === 1) {
    log("failed", fields);
    throw new Error("A first attempt that is meant to fail");
  }
  if (role === "unordered" && quirk === "put off" && attempt === 1) {
    log("failed", fields);
    return nack(new Error("A long backoff"), { delay: 2000 + random.below(2000) });
  }
  if (role === "unordered" && quirk === "slow") await realDelay(1000 + random.below(2000));
  log("handled", fields);
}

async function subscribe() {
  const retry = { maxAttempts: 5, minTimeout: 20 };
  const subscription = broker.subscribe("t", handle, { ...OPTIONS[role], retry });
  subscription.ready.then(() => log("ready"), () => {});
  const { message } = await subscription.finished.then(() => new Error("It ended"), (e) => e);
  const missed = role === "lone" && message.includes("may have missed messages");
  log(missed ? "missed" : "ended", { message });
  if (missed) await subscribe();
}

await Promise.all([subscribe(), nextCommand()]);
