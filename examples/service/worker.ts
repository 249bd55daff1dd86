// The worker of the service. web.ts says how to run it.
//
// After a crash a message comes again, so every step of a handler here is safe to repeat.

import { parseArgs } from "node:util";
import { openBroker } from "./broker.ts";
import { openDatabase, type User } from "./database.ts";
import { numberFlag, stopRequested } from "./process.ts";

const { values: flags } = parseArgs({
  options: {
    "data": { type: "string", default: "service-data" },
    "mail-url": { type: "string", default: "http://127.0.0.1:8000/mail-stand-in" },
    "mail-timeout": { type: "string", default: "10000" }, // In milliseconds, as is the backoff.
    "backoff": { type: "string", default: "2000" },
  },
});
const mailUrl = new URL(flags["mail-url"]);
const mailTimeout = numberFlag(flags, "mail-timeout");
const backoff = numberFlag(flags, "backoff");
const db = openDatabase(flags.data);
const broker = await openBroker(flags.data);

// By default the waits double from 2 s to 10 minutes, and a message has about 14 hours in all.
const retry = { minTimeout: backoff, maxTimeout: 300 * backoff, maxAttempts: 100 };

const getUser = (id: string) => db.prepare("SELECT * FROM users WHERE id = ?").get(id) as User;

/** A message keeps its id when it comes again, so each one makes a single update. */
async function announce(messageId: string, text: string): Promise<void> {
  await broker.publish("updates", text, { idempotencyKey: messageId });
}

// One user's events are handled in order, so a cancel cannot pass the schedule that it cancels.
const accounts = broker.subscribe("accounts", async ({ id, payload: event }) => {
  const { userId } = event;
  const reminder = `reminder:${userId}`;
  await announce(id, `${getUser(userId).email} ${event.type}`);
  if (event.type === "confirmed") {
    await broker.unschedule("mail", reminder);
    return;
  }
  await broker.publish("mail", { kind: "welcome", userId }, {
    idempotencyKey: `welcome:${userId}`,
  });
  // On a repeat, the id replaces a reminder that waits, and the key drops one that has gone out.
  await broker.schedule("mail", { kind: "reminder", userId }, {
    at: event.remindAt,
    id: reminder,
    idempotencyKey: reminder,
  });
}, { group: "accounts", order: "key", retry });

const payments = broker.subscribe("payments", async ({ id, payload }) => {
  const { webhookId, email, cents } = payload;
  db.prepare("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)").run(webhookId, email, cents);
  await announce(id, `${email} paid ${cents} cents`);
}, { group: "payments", order: "none", retry });

// Without order, a mail that waits for its retry holds up no other. Up to 32 calls run at once.
const mail = broker.subscribe("mail", async ({ id, payload, signal, nack, deadLetter }) => {
  const { kind, userId } = payload;
  const user = getUser(userId);
  // A cancel comes too late for a reminder that is already due, so the database has the last word.
  if (kind === "reminder" && user.confirmed) return;

  const { ok, status, headers, body } = await fetch(mailUrl, {
    method: "POST",
    // A crash or timeout can follow a call that worked. The API knows the repeat by this key.
    headers: { "content-type": "application/json", "idempotency-key": `${kind}:${userId}` },
    body: JSON.stringify({ to: user.email, template: kind, code: user.code }),
    redirect: "error",
    signal, // Aborted at the ackTimeout.
  });
  await body?.cancel();
  if (ok) return await announce(id, `${user.email} was sent a ${kind}`);

  const error = new Error(`The mail API answered ${status}`);
  if (status === 429) {
    // Being asked to slow down is no failure, so it spends no attempt.
    const after = headers.get("retry-after") ?? ""; // Seconds, or a date.
    const asked = /^\d+$/.test(after) ? 1000 * Number(after) : Date.parse(after) - Date.now();
    nack(error, { delay: asked > 0 ? Math.min(asked, 3_600_000) : backoff, countAttempt: false });
  } else if (status >= 500 || status === 408 || status === 409) nack(error);
  else deadLetter(error); // It is kept. Mend the cause, and call broker.deadLetters.redrive().
}, { group: "mail", order: "none", retry, ackTimeout: mailTimeout });

await Promise.all([accounts.ready, payments.ready, mail.ready]);
console.log("Working");

// A subscription that fails ends the process with its error, for a supervisor to start it again.
await Promise.race([stopRequested, accounts.finished, payments.finished, mail.finished]);
// This waits only for what is in hand. The backlog and the retries stay in the file.
await broker.close({ drain: false, timeout: 5000 });
db.close();
