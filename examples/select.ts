// One loop over two subscriptions: alerts go before chores, silence is noticed, a signal stops it.
//
//   deno run examples/select.ts

import { after, Broker, select } from "@sluice/broker";

await using broker = new Broker<{ alerts: { text: string }; chores: string }>();
await using alerts = broker.subscribe("alerts");
await using chores = broker.subscribe("chores");
const stop = new AbortController();

await broker.publishAll("chores", ["rotate the logs", "water the plants"]);
await broker.publishAll("alerts", [{ text: "disk full" }, { text: "fan stopped" }]);

let idled = 0;
while (true) {
  const picked = await select({
    stop: stop.signal,
    alert: alerts,
    chore: chores,
    idle: after(100),
  }, { priority: true });

  if (picked.key === "stop" || picked.done) {
    console.log(`stop:  ${picked.value}`);
    break;
  } else if (picked.key === "alert") console.log(`alert: ${picked.value.payload.text}`);
  else if (picked.key === "chore") console.log(`chore: ${picked.value.payload}`);
  else {
    console.log("idle:  nothing for 100 ms");
    if (++idled === 1) await broker.publish("chores", "sweep up");
    else stop.abort("the shift is over");
  }
}
