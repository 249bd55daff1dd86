// A client that publishes from the run's first command to its second, and logs each outcome.

import { range, seeded } from "../support/data.ts";
import { realDelay, track } from "../support/waiting.ts";
import { broker, leave } from "./client.ts";
import { log, nextCommand, settings } from "./contact.ts";

const KEYS = range(16).map((n) => `k${n}`);

const random = seeded(settings.seed);
const pending = new Set();
let count = 0;

/** Tells the members how to misbehave. A long wait can hold everything up, so those are rare. */
function drawQuirk() {
  if (random.chance(0.01)) return "fail";
  return random.chance(0.002) ? random.pick(["put off", "slow"]) : undefined;
}

function publish(key, quirk?) {
  const payload = `${settings.life}/${count++}`;
  log("sent", { payload, key });
  const outcome = broker.publish("t", payload, { key, headers: { quirk } }).then(
    ({ id, partition, offset }) => log("accepted", { payload, id, partition, offset }),
    ({ message }) => log("rejected", { payload, message }),
  ).finally(() => pending.delete(outcome));
  pending.add(outcome);
  return outcome;
}

const publishAny = () => publish(random.pick(KEYS), drawQuirk());

log("ready");
await nextCommand();
const healed = track(nextCommand());
while (healed.state === "pending") {
  if (random.chance(0.02)) range(random.pick([10, 30, 100, 300])).forEach(publishAny);
  else await publishAny();
  await realDelay(settings.pause ?? 8);
}

// What was sent under faults may still be rejected. What is sent after this must not be.
await Promise.all(pending);
if (healed.value === "leave") await leave({});
log("fresh");
await Promise.all(KEYS.map((key) => publish(key)));
log("finished");
await nextCommand();
