import { assert, assertEquals } from "@std/assert";
import { range, seeded } from "../support/data.ts";
import { until, withinPatience } from "../support/waiting.ts";
import { listen, openService, signed, startMailApi } from "./service_support.ts";

const DAY = 86_400_000;
const ODD = `<b>"');--$&\\n@example.com`;
const address = (name) => `${name}@example.com`;
const assertSameItems = (actual, expected) => assertEquals(actual.toSorted(), expected.toSorted());

Deno.test("service: killed again and again, it loses nothing and does nothing twice", async () => {
  await using api = startMailApi();
  await using service = openService();
  const random = seeded(1);
  const [updates, accepted, payments, confirmed] = [[], [], [], []];

  // Reminders are due either in a day or at once, so no outcome depends on the machine's speed.
  let remindAfter = DAY;
  let web, listener;
  async function startWeb() {
    await listener?.ended;
    web = await service.startWeb({ "remind-after": remindAfter });
    listener = await listen(web, updates);
  }
  const startWorker = (timeout = DAY) =>
    service.startWorker({ "mail-url": api.url, "mail-timeout": timeout });

  async function signUp(email) {
    assertEquals(await web.post("/signup", { email }), 201);
    accepted.push(email);
  }
  async function confirm({ email, code }) {
    assertEquals(await web.post("/confirm", { code }), 200);
    assertEquals(await web.post("/confirm", { code }), 200);
    confirmed.push(email);
  }
  const sendWebhook = ({ id, email, cents }) =>
    web.post("/webhook", ...signed(id, { email, cents }));

  /** Sends sign-ups and webhooks all at once, and kills a process when some are answered. */
  async function killUnderTraffic(victim, round) {
    let answers = 0;
    const killAt = 4 + random.below(8);
    await Promise.all(
      range(20).map(async (n) => {
        const email = address(`${round}-${n}`);
        if (random.chance(0.6)) {
          if (await web.post("/signup", { email }) === 201) accepted.push(email);
        } else {
          const payment = { id: `evt_${round}_${n}`, email, cents: 1 + random.below(5000) };
          payments.push(payment);
          payment.taken = await sendWebhook(payment) === 202;
        }
        if (++answers === killAt) await victim.kill();
      }),
    );
  }

  // The web process starts alone, and the work waits for a worker.
  await startWeb();
  const app = service.openFile("app.db");
  const broker = service.openBroker();
  const users = () => app.prepare("SELECT * FROM users").all();
  const welcomed = (email) => until(() => api.sent("welcome").some(({ to }) => to === email));
  const retryOf = (email) => {
    const { id } = users().find((user) => user.email === email);
    return until(async () =>
      (await broker.pending({ topic: "mail" }))
        .find(({ message, retryAt }) => message.payload.userId === id && retryAt !== null)
    );
  };
  const topic = async (name) => (await broker.stats()).topics.find((topic) => topic.name === name);
  async function settle() {
    await until(() => !app.prepare("SELECT 1 FROM outbox").get());
    for (const name of ["accounts", "payments", "mail"]) {
      await until(async () => {
        const { scheduled, subscriptions } = await topic(name);
        return scheduled === 0 && subscriptions[0].lag === 0;
      });
    }
  }
  for (const name of ["accounts", "payments"]) await broker.createTopic(name, { retention: {} });

  const [bounced, limited, down, hung] = ["bounced", "limited", "down", "hung"].map(address);
  api.answers.set(bounced, 422).set(limited, 429).set(down, 503).set(hung, "hang");
  for (const email of [bounced, limited, down, hung, ODD]) await signUp(email);
  let worker = await startWorker();

  // Calls that fail or hang hold up no other, and a 429 spends no attempt.
  await welcomed(ODD);
  await until(() => api.callsTo(limited).length > 3);
  assertEquals((await retryOf(limited)).attempts, 0);
  api.answers.delete(limited);

  // The worker dies with a call in flight, and with another past Sluice's default of five attempts.
  await welcomed(hung);
  await until(async () => (await retryOf(down)).attempts > 5);
  await killUnderTraffic(worker, "a");
  const { attempts } = await retryOf(down);
  assert(attempts > 5, `The kill left ${attempts} attempts`);
  worker = await startWorker(200);
  await until(async () => (await retryOf(down)).attempts > attempts);
  api.answers.delete(down);
  await until(() => api.callsTo(hung).length > 2); // Only a timeout brings on the third.
  api.answers.delete(hung);
  assertEquals((await worker.stop("SIGTERM")).code, 0);
  worker = await startWorker();

  // A sign-up fails between its two writes.
  const failOn = (write) =>
    app.exec(`CREATE TRIGGER fault BEFORE ${write} ON outbox BEGIN SELECT RAISE(ABORT, 'x'); END`);
  failOn("INSERT");
  assertEquals(await web.post("/signup", { email: address("rolled-back") }), 500);
  app.exec("DROP TRIGGER fault");

  // The web process dies between a publish and the deletion of its row.
  await until(() => !app.prepare("SELECT 1 FROM outbox").get());
  failOn("DELETE");
  await signUp(address("published"));
  await welcomed(address("published"));
  await web.kill();
  app.exec("DROP TRIGGER fault");
  await startWeb();

  // It dies between a commit and the publish, which is waiting for the broker's file.
  const brokerFile = service.openFile("broker.db");
  brokerFile.exec("BEGIN IMMEDIATE");
  await signUp(address("committed"));
  await web.kill();
  brokerFile.exec("ROLLBACK");
  await startWeb();

  await killUnderTraffic(web, "b");
  await startWeb();

  // Everyone so far confirms, a day early. Only the cancels can empty the schedule.
  await until(async () => (await topic("mail")).scheduled === users().length);
  for (const user of users()) await confirm(user);
  await settle();

  // From here on reminders are due at once. This one is in its retries when the user confirms.
  remindAfter = 0;
  assertEquals((await web.stop("SIGTERM")).code, 0);
  assertEquals(await listener.ended, "cleanly");
  await startWeb();
  const [late, early] = ["late", "early"].map(address);
  api.answers.set(late, 503);
  await signUp(late);
  await until(() => api.callsTo(late).some(({ template }) => template === "reminder"));
  await killUnderTraffic(worker, "c");
  // This one is confirmed before any worker has seen the sign-up.
  await signUp(early);
  for (const user of users()) if ([late, early].includes(user.email)) await confirm(user);

  // Two workers share what is left, and one of them dies.
  [worker] = await Promise.all([startWorker(), startWorker()]);
  await killUnderTraffic(worker, "d");
  await killUnderTraffic(web, "e");
  await startWeb();
  api.answers.delete(late);

  // The sender repeats every webhook that got no answer, and half of the others.
  for (const [n, payment] of payments.entries()) {
    if (!payment.taken || n % 2) assertEquals(await sendWebhook(payment), 202);
  }
  await settle();

  // A kill seldom lands between a handler's last step and its ack, so now everything comes again.
  const callsBefore = api.calls.length;
  for (const group of ["accounts", "payments"]) {
    await broker.pause(group);
    await broker.seek(group, "earliest");
    await broker.resume(group);
  }
  await settle();
  assertEquals(api.calls.length, callsBefore);

  // The audit. A sign-up that got no answer may have been committed or not.
  const emails = users().map(({ email }) => email);
  const toWelcome = emails.filter((email) => email !== bounced);
  const toRemind = emails.filter((email) => !confirmed.includes(email));
  assertEquals(accepted.filter((email) => !emails.includes(email)), []);
  assert(!emails.includes(address("rolled-back")));
  assertSameItems(api.sent("welcome").map(({ to }) => to), toWelcome);
  assertSameItems(api.sent("reminder").map(({ to }) => to), toRemind);
  assertSameItems(
    app.prepare("SELECT * FROM payments").all().map((row) => Object.values(row).join()),
    payments.map(({ id, email, cents }) => [id, email, cents].join()),
  );

  const userId = users().find(({ email }) => email === bounced).id;
  assertEquals(
    (await broker.deadLetters.list()).map(({ message, error }) => [message.payload, error.message]),
    [[{ kind: "welcome", userId }, "The mail API answered 422"]],
  );

  const log = await Array.fromAsync(
    broker.subscribe("updates", { from: "earliest", until: "end" }),
    ({ id, payload }) => ({ id, text: payload, skipped: 0 }),
  );
  await until(() => updates.at(-1).id === log.at(-1).id);
  assertEquals(updates, log);
  assertSameItems(updates.map(({ text }) => text), [
    ...emails.map((email) => `${email} signed-up`),
    ...confirmed.map((email) => `${email} confirmed`),
    ...toWelcome.map((email) => `${email} was sent a welcome`),
    ...toRemind.map((email) => `${email} was sent a reminder`),
    ...payments.map(({ email, cents }) => `${email} paid ${cents} cents`),
  ]);
  await web.kill();
  await listener.ended;
});

Deno.test("service: bad input is refused, and a stuck client holds up nothing", async () => {
  await using service = openService();
  const web = await service.startWeb();
  const worker = await service.startWorker({ "mail-url": `${web.url}/mail-stand-in` });

  const payment = { email: ODD, cents: 900 };
  const [body, headers] = signed("evt_1", payment);
  for (
    const [status, ...request] of [
      [400, "/signup", "{"],
      [400, "/signup", "null"],
      [400, "/signup", { email: [address("a")] }],
      [400, "/signup", { email: address("a\n\nid:1") }],
      [413, "/signup", { email: "a".repeat(17_000) }],
      [201, "/signup", { email: ODD }],
      [409, "/signup", { email: ODD.toUpperCase() }],
      [400, "/confirm", { code: 1 }],
      [404, "/confirm", { code: "' OR ''='" }],
      [404, "/updates", {}],
      [400, "/webhook", body],
      [401, "/webhook", body, { "webhook-id": "evt_1" }],
      [401, "/webhook", body, { ...headers, "webhook-id": "evt_2" }],
      [401, "/webhook", { ...payment, cents: 901 }, headers],
      [400, "/webhook", ...signed("evt_1", { ...payment, cents: 0.5 })],
    ]
  ) assertEquals(await web.post(...request), status, JSON.stringify(request).slice(0, 200));

  // Enough to fill the socket's buffers, and then the topic.
  using stuck = await Deno.connect({ hostname: "127.0.0.1", port: Number(new URL(web.url).port) });
  await stuck.write(new TextEncoder().encode("GET /updates HTTP/1.1\r\nHost: a\r\n\r\n"));
  await stuck.read(new Uint8Array(1));
  const broker = service.openBroker();
  await broker.createTopic("updates", { capacity: 2, retention: { messages: 1 } });
  for (const _ of range(20)) await withinPatience(broker.publish("updates", "x".repeat(1e6)));

  // The stand-in prints the code that confirms the account.
  const [, printed] = await until(() => web.output.stdout.match(/^Mail: (.*)\n/m));
  const { to, code } = JSON.parse(printed);
  assertEquals([to, await web.post("/confirm", { code })], [ODD, 200]);

  const exits = await Promise.all([web.stop("SIGINT"), worker.stop("SIGINT")]);
  assertEquals(exits.map(({ code }) => code), [0, 0]);
  assert(!/error|skipped/i.test(exits[0].stderr), exits[0].stderr);
});
