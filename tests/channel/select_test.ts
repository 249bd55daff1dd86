import { after, Channel, ChannelClosedError, select, trySelect } from "@sluice/broker/channel";
import { assert, assertEquals, assertRejects, assertThrows } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { ODD_NAMES, range, seedMathRandom, watchedSignal } from "../support/data.ts";
import { never, track, turn } from "../support/waiting.ts";

function holding(...values) {
  const channel = new Channel({ capacity: values.length || 1 });
  for (const value of values) channel.trySend(value);
  return channel;
}

const SENDERS = {
  plain: (channel, value) => channel.send(value),
  selecting: (channel, value) => select({ idle: new Channel(), sent: channel.sendCase(value) }),
};
const RECEIVERS = {
  plain: (channel) => channel.receive(),
  selecting: async (channel) => (await select({ channel, idle: new Channel() })).value,
};

for (const [sender, send] of Object.entries(SENDERS)) {
  for (const [receiver, receive] of Object.entries(RECEIVERS)) {
    Deno.test(`select: a ${sender} sender pairs with a ${receiver} receiver`, async () => {
      for (const capacity of [0, 1]) {
        const channel = new Channel({ capacity });
        const sendersFirst = range(3).map((n) => send(channel, n));
        assertEquals(await Promise.all(range(3).map(() => receive(channel))), range(3));
        const receiversFirst = range(3).map(() => receive(channel));
        await Promise.all([...sendersFirst, ...range(3).map((n) => send(channel, n))]);
        assertEquals(await Promise.all(receiversFirst), range(3));
      }
    });
  }
}

Deno.test("select: takes one value of two that are ready", async () => {
  const [a, b] = [holding("a"), holding("b")];
  const { key, value, done } = await select({ a, b });
  assertEquals([value, done, a.size + b.size], [key, false, 1]);
});

Deno.test("select: a value sent just after a timeout has won stays", async () => {
  using time = new FakeTime();
  const channel = holding();
  const picked = select({ channel, late: after(10) });
  time.tick(10);
  channel.trySend("late");
  assertEquals([(await picked).key, channel.size], ["late", 1]);
});

Deno.test("select: never pairs with itself, but with another like it", async () => {
  const channel = new Channel();
  const first = track(select({ in: channel, out: channel.sendCase("first") }));
  await turn();
  assertEquals(first.state, "pending");
  const second = await select({ in: channel, out: channel.sendCase("second") });
  assertEquals([second.key, (await first.promise).key].sort(), ["in", "out"]);
  assertEquals([channel.trySend(1), channel.tryReceive()], [false, { state: "empty" }]);
});

Deno.test("select: one channel in two cases takes one value", async () => {
  const channel = new Channel();
  const picked = select({ a: channel, b: channel });
  assertEquals([channel.trySend(1), channel.trySend(2), (await picked).value], [true, false, 1]);
});

Deno.test("select: a loser leaves the tail of a queue intact", async () => {
  const [channel, other] = [new Channel(), new Channel()];
  const first = channel.receive();
  const picked = select({ channel, other });
  other.trySend("other");
  const last = channel.receive();
  assertEquals(range(3).map((n) => channel.trySend(n)), [true, true, false]);
  assertEquals([await first, (await picked).key, await last], [0, "other", 1]);
});

Deno.test("select: two ready cases beside two idle ones split evenly", async () => {
  using _ = seedMathRandom(1);
  const cases = { x: holding(), a: holding(1), b: holding(1), y: holding() };
  let wins = 0;
  for (let i = 0; i < 10_000; i++) {
    const { key } = await select(cases);
    cases[key].trySend(1);
    if (key === "a") wins++;
  }
  assert(Math.abs(wins - 5000) < 200, `${wins} of 10,000`);
});

Deno.test("select: priority takes the first ready case, a settled promise included", async () => {
  const [a, b] = [holding(...range(20)), holding(1)];
  for (const n of range(20)) assertEquals((await select({ a, b }, { priority: true })).value, n);
  const picked = await select({ config: Promise.resolve(7), b }, { priority: true });
  assertEquals([picked, b.size], [{ key: "config", value: 7, done: false }, 1]);
});

Deno.test("select: signals, promises and closed channels, before and after it waits", async () => {
  for (const early of [true, false]) {
    const run = (source, trigger) => {
      if (early) trigger();
      const picked = select({ source, off: null, unset: undefined, idle: new Channel() });
      if (!early) trigger();
      return picked;
    };
    const stop = new AbortController();
    assertEquals((await run(stop.signal, () => stop.abort("why"))).value, "why");
    const [good, bad] = [Promise.withResolvers(), Promise.withResolvers()];
    assertEquals((await run(good.promise, () => good.resolve(1))).value, 1);
    await assertRejects(() => run(bad.promise, () => bad.reject(new RangeError())), RangeError);
    const [a, b, c] = [new Channel(), new Channel(), new Channel()];
    assertEquals(await run(a, () => a.close()), { key: "source", value: undefined, done: true });
    await assertRejects(() => run(b, () => b.close(new RangeError())), RangeError);
    const error = await assertRejects(
      () => run(c.sendCase(5), () => c.close()),
      ChannelClosedError,
    );
    assertEquals(error.value, 5);
  }
});

Deno.test("select: an abort rejects it and no case takes effect", async () => {
  const channel = new Channel();
  const stop = new AbortController();
  const picked = select({ sent: channel.sendCase(1) }, { signal: stop.signal });
  stop.abort(new RangeError());
  await assertRejects(() => picked, RangeError);
  assertEquals(channel.tryReceive(), { state: "empty" });
});

Deno.test("select: after() counts from its call, and holds a timer only while waited on", async () => {
  using time = new FakeTime();
  const [late, channel] = [after(100), new Channel()];
  const first = select({ late, channel });
  time.tick(60);
  channel.trySend(1);
  assertEquals([(await first).key, time.next()], ["channel", false]);
  const second = track(select({ late, channel }));
  await time.tickAsync(39), await turn();
  assertEquals(second.state, "pending");
  time.tick(1);
  assertEquals([(await second.promise).key, trySelect({ late }).key], ["late", "late"]);
});

Deno.test("select: a timeout of 40 days or Infinity does not fire early", async () => {
  // A fake clock hides the overflow, so this one is real.
  const picked = await select({ a: after(40 * 864e5), b: after(Infinity), soon: after(20) });
  assertEquals(picked.key, "soon");
  using time = new FakeTime();
  const start = time.now;
  const late = select({ late: after(40 * 864e5) });
  while (await time.nextAsync());
  assertEquals([(await late).key, time.now - start], ["late", 40 * 864e5]);
});

Deno.test("select: 100,000 rounds leave nothing on the cases that lose", async () => {
  const [busy, silent] = [new Channel(), new Channel()];
  const { signal, listeners } = watchedSignal();
  let reactions = 0;
  const pending = { then: () => reactions++ };
  for (let n = 0; n < 100_000; n++) {
    const picked = select({ busy, silent, pending, signal }, { signal });
    busy.send(n);
    if ((await picked).value !== n) throw new Error(`Round ${n} went wrong`);
  }
  assertEquals([silent.trySend(1), reactions, listeners.size], [false, 1, 0]);
});

Deno.test("select: any text is a key", async () => {
  for (const name of ODD_NAMES) assertEquals((await select({ [name]: holding(1) })).key, name);
});

Deno.test("trySelect: answers at once", () => {
  const channel = holding();
  assertEquals(trySelect({ channel }), undefined);
  assertEquals(trySelect({ sent: channel.sendCase(1) })?.key, "sent");
  assertEquals(trySelect({ sent: channel.sendCase(2) }), undefined);
  assertEquals(trySelect({ channel }), { key: "channel", value: 1, done: false });
});

Deno.test("select: bad arguments are refused, and take nothing", async () => {
  const channel = holding(1);
  await assertRejects(() => select({ off: null }), TypeError, "no case is enabled");
  await assertRejects(() => select([channel]), TypeError, "must be an object");
  await assertRejects(() => select({ channel, bad: 5 }), TypeError, 'case "bad"');
  await assertRejects(() => select({ channel }, { prio: true }), TypeError, '"prio"');
  assertThrows(() => trySelect({ channel, promise: never() }), TypeError, 'case "promise"');
  assertThrows(() => after(NaN), RangeError, "NaN");
  assertEquals(channel.size, 1);
});
