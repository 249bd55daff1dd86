// The oldest TypeScript that is supported has to refuse these, as the newest does.

import { Broker } from "@sluice/broker";

const broker = new Broker<{ orders: { id: number }; mail: string }>();
broker.publish("orders", { id: 1 });
// @ts-expect-error: another topic's payload
broker.publish("orders", "ada");
// @ts-expect-error: no such topic
broker.publish("order", { id: 1 });
// @ts-expect-error: no such field
broker.subscribe("orders", ({ payload }) => payload.total);
for await (const { payload } of broker.subscribe("orders")) {
  // @ts-expect-error: no such field
  payload.total;
}
for await (const [first] of broker.subscribe("orders").batches({ size: 2 })) {
  // @ts-expect-error: no such field
  first.payload.total;
}
