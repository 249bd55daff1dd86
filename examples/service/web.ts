// A small service to copy: sign-ups, reminders, a payment webhook, mail and live updates. Either
// process may be killed at any moment, and nothing is lost or takes effect twice. Start both, in
// any order, and a second worker if you like:
//
//   flags="--allow-read=service-data --allow-write=service-data --allow-net=127.0.0.1"
//   deno run $flags examples/service/web.ts --remind-after 30000
//   deno run $flags examples/service/worker.ts
//
// Then open http://127.0.0.1:8000, or use curl. Mail is printed by this process, with the code
// that confirms the account. Wait 30 s instead, and a reminder follows.
//
//   curl -N 127.0.0.1:8000/updates
//   curl 127.0.0.1:8000/signup -d '{"email":"user@example.com"}'
//   curl 127.0.0.1:8000/confirm -d '{"code":"..."}'
//
//   body='{"email":"user@example.com","cents":900}'
//   mac=$(printf %s "evt_1.$body" | openssl dgst -sha256 -hmac demo-secret -r | cut -c-64)
//   curl 127.0.0.1:8000/webhook -d "$body" -H "webhook-id: evt_1" -H "webhook-signature: $mac"
//
// Before it faces the world, give it a real secret and mail API, and put /updates behind a login.

import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { TopicFullError } from "@sluice/broker";
import { openBroker } from "./broker.ts";
import { openDatabase, transaction, type User } from "./database.ts";
import { checkEmail, eventStream, parseJson, readBody, Refusal, verifyWebhook } from "./http.ts";
import { addToOutbox, relay } from "./outbox.ts";
import { PAGE } from "./page.ts";
import { numberFlag, stopRequested, stopSignal } from "./process.ts";

const { values: flags } = parseArgs({
  options: {
    "data": { type: "string", default: "service-data" },
    "port": { type: "string", default: "8000" },
    "webhook-secret": { type: "string", default: "demo-secret" },
    "remind-after": { type: "string", default: "86400000" }, // In milliseconds: a day.
  },
});
const port = numberFlag(flags, "port");
const remindAfter = numberFlag(flags, "remind-after");
const db = openDatabase(flags.data);
const broker = await openBroker(flags.data);

async function signUp(request: Request): Promise<Response> {
  const email = checkEmail(parseJson(await readBody(request)).email);
  const userId = crypto.randomUUID();
  transaction(db, () => {
    const { changes } = db.prepare("INSERT OR IGNORE INTO users VALUES (?, ?, ?, 0)")
      .run(userId, email, crypto.randomUUID());
    if (changes === 0) throw new Refusal(409, "That address has signed up already");
    addToOutbox(db, { type: "signed-up", userId, remindAt: Date.now() + remindAfter });
  });
  return new Response("Signed up\n", { status: 201 });
}

async function confirm(request: Request): Promise<Response> {
  const { code } = parseJson(await readBody(request));
  if (typeof code !== "string") throw new Refusal(400, "code must be a string");
  transaction(db, () => {
    const user = db.prepare("SELECT * FROM users WHERE code = ?").get(code) as User | undefined;
    if (!user) throw new Refusal(404, "No account has that code");
    if (user.confirmed) return;
    db.prepare("UPDATE users SET confirmed = 1 WHERE id = ?").run(user.id);
    addToOutbox(db, { type: "confirmed", userId: user.id });
  });
  return new Response("Confirmed\n");
}

async function takeWebhook(request: Request): Promise<Response> {
  const body = await readBody(request);
  const webhookId = await verifyWebhook(request.headers, body, flags["webhook-secret"]);
  const { email, cents } = parseJson(body);
  if (typeof cents !== "number" || !Number.isSafeInteger(cents) || cents <= 0) {
    throw new Refusal(400, "cents must be a whole number above 0");
  }
  const payment = { webhookId, email: checkEmail(email), cents };
  // The sender repeats it until it sees a success. A repeat gets one too, and stores nothing.
  await broker.publish("payments", payment, { idempotencyKey: webhookId, wait: false });
  return new Response("Accepted\n", { status: 202 });
}

function streamUpdates(request: Request): Response {
  const lastId = request.headers.get("last-event-id");
  const from = lastId ? { after: lastId } : "earliest";
  // A client that stops reading misses updates, and does not hold the worker back.
  return eventStream(broker.subscribe("updates", { from, slow: "skip", signal: stopSignal }));
}

/** Plays the mail API, and fails now and then to show the retries. */
async function standInForMail(request: Request): Promise<Response> {
  const mail = parseJson(await readBody(request));
  if (Math.random() < 0.25) return new Response("Try again\n", { status: 503 });
  console.log("Mail:", JSON.stringify(mail));
  return new Response("Sent\n");
}

const routes: Record<string, (request: Request) => Response | Promise<Response>> = {
  "GET /": () => new Response(PAGE, { headers: { "content-type": "text/html" } }),
  "GET /updates": streamUpdates,
  "POST /signup": signUp,
  "POST /confirm": confirm,
  "POST /webhook": takeWebhook,
  "POST /mail-stand-in": standInForMail,
};

const server = Deno.serve({
  hostname: "127.0.0.1",
  port,
  onListen: ({ port }) => console.log(`Open http://127.0.0.1:${port}/`),
}, async (request) => {
  try {
    const route = routes[`${request.method} ${new URL(request.url).pathname}`];
    if (!route) throw new Refusal(404, "Not found");
    return await route(request);
  } catch (error) {
    if (error instanceof Refusal) {
      return new Response(`${error.message}\n`, { status: error.status });
    }
    if (error instanceof TopicFullError) return new Response("Try again later\n", { status: 503 });
    throw error;
  }
});
const relaying = relay(db, broker, stopSignal);

// The sources stop first, and then the broker. What is left in the outbox goes at the next start.
await stopRequested;
await relaying;
await Promise.race([server.shutdown(), sleep(2000)]);
await broker.close({ drain: false, timeout: 5000 });
db.close();
Deno.exit(); // A stuck client's connection may still be open.
