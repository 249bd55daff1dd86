// Delivers webhooks to a flaky server of its own: in order for each customer, 20 calls at once.
//
//   deno run --allow-net=127.0.0.1 examples/webhooks.ts

import { Broker } from "@sluice/broker";

interface Hook {
  customer: string;
  sequence: number;
}

// The receiving side. It is slow, and some customers' endpoints have faults.
const received = new Map<string, number[]>();
const seen = new Map<string, number>();
const hangUps: (() => void)[] = [];
const calls = { now: 0, most: 0, retryAfter: 0, attempt: "" };

await using server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen() {} }, async (req) => {
  const { customer, sequence }: Hook = await req.json();
  const id = req.headers.get("idempotency-key")!;
  const triedAt = seen.get(id);
  seen.set(id, Date.now());
  if (customer === "hanging") {
    await new Promise<void>((resolve) => hangUps.push(resolve));
    return new Response(null, { status: 504 });
  }
  calls.most = Math.max(calls.most, ++calls.now);
  await new Promise((resolve) => setTimeout(resolve, 40));
  calls.now--;
  if (customer === "gone") return new Response(null, { status: 410 });
  if (customer === "limited" && sequence === 1) {
    if (!triedAt) return new Response(null, { status: 429, headers: { "retry-after": "1" } });
    calls.retryAfter = seen.get(id)! - triedAt;
    calls.attempt = req.headers.get("attempt")!;
  } else if (sequence === 2 && !triedAt) return new Response(null, { status: 503 });
  received.set(customer, [...received.get(customer) ?? [], sequence]);
  return new Response(null, { status: 204 });
});

// The sending side.
const broker = new Broker<{ hooks: Hook }>({
  onEvent: (event) => event.type === "retry" || console.log(event.description),
});

/** The header holds seconds or a date. */
function retryAfter(response: Response): number | undefined {
  const header = response.headers.get("retry-after") ?? "";
  const delay = /^\d+$/.test(header) ? Number(header) * 1000 : Date.parse(header) - Date.now();
  return delay >= 0 ? delay : undefined;
}

const sender = broker.subscribe("hooks", async (message) => {
  const { id, payload, attempt, signal, nack, deadLetter } = message;
  const response = await fetch(`http://127.0.0.1:${server.addr.port}/`, {
    method: "POST",
    headers: { "idempotency-key": id, attempt: `${attempt}` },
    body: JSON.stringify(payload),
    signal,
  });
  await response.body?.cancel();
  if (response.ok) return;
  const { status } = response;
  const error = new Error(`${payload.customer} answered ${status}`);
  const delay = retryAfter(response);
  // Being asked to come back later is no failure, so it spends none of the attempts.
  if (delay !== undefined && (status === 429 || status === 503)) {
    nack(error, { delay, countAttempt: false });
  } else if (status >= 500 || status === 408 || status === 429) nack(error, { delay });
  else deadLetter(error);
}, { name: "sender", order: "key", concurrency: 20, ackTimeout: 10_000 });

const customers = ["limited", ...Array.from({ length: 30 }, (_, n) => `customer-${n}`)];
const hooks = [1, 2, 3].flatMap((sequence) =>
  customers.map((customer) => ({ customer, sequence }))
);
hooks.push({ customer: "gone", sequence: 1 });
await broker.publishAll("hooks", hooks, { key: (hook) => hook.customer });
await sender.drain();

// A call that never returns cannot hold up shutdown: at the deadline its signal is aborted.
await broker.publish("hooks", { customer: "hanging", sequence: 1 }, { key: "hanging" });
const { abandoned, deadLetters } = await broker.close({ timeout: 300 });
for (const hangUp of hangUps) hangUp();

const inOrder = [...received.values()].filter((sequences) => sequences.join() === "1,2,3");
console.log(`${inOrder.length} of ${customers.length} customers got all their hooks in order`);
console.log(`At most ${calls.most} calls ran at once`);
console.log(`Retry-After: 1 meant a wait of ${calls.retryAfter} ms, then attempt ${calls.attempt}`);
console.log(`${deadLetters} dead letter, and ${abandoned} call abandoned at the deadline`);
