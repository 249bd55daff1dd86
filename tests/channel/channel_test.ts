import { Channel, ChannelClosedError } from "@sluice/broker/channel";
import { assert, assertEquals, assertRejects, assertStrictEquals, assertThrows } from "@std/assert";
import { deadline, pooledMap } from "@std/async";
import { FakeTime } from "@std/testing/time";
import { range, watchedSignal } from "../support/data.ts";
import { track, turn } from "../support/waiting.ts";

const DONE = { value: undefined, done: true };

Deno.test("channel: capacity 0 is a rendezvous", async () => {
  const channel = new Channel();
  assertEquals([channel.capacity, channel.trySend(1)], [0, false]);
  const sent = track(channel.send(2));
  await turn();
  assertEquals([sent.state, channel.size], ["pending", 0]);
  assertEquals(await channel.receive(), 2);
  await sent.promise;
});

Deno.test("channel: a buffer holds exactly its capacity, through growth and wrap-around", () => {
  const channel = new Channel({ capacity: 10_000 });
  for (const n of range(3)) channel.trySend(n), channel.tryReceive();
  assertEquals(range(10_001).filter((n) => channel.trySend(n)).length, 10_000);
  assertEquals(range(10_000).map(() => channel.tryReceive().value), range(10_000));
  assertEquals(channel.tryReceive(), { state: "empty" });
});

Deno.test("channel: a receive from a full buffer lets the oldest sender in first", async () => {
  const channel = new Channel({ capacity: 1 });
  const sends = range(3).map((n) => channel.send(n));
  assertEquals(channel.tryReceive(), { state: "ok", value: 0 });
  assertEquals(channel.trySend("newcomer"), false);
  assertEquals([await channel.receive(), await channel.receive()], [1, 2]);
  await Promise.all(sends);
});

Deno.test("channel: aborting the middle of three waiters leaves the others in order", async () => {
  const channel = new Channel();
  const reason = new Error("no");
  let stop = new AbortController();
  const options = (n) => n === 1 ? { signal: stop.signal } : {};
  const reads = Promise.allSettled(range(3).map((n) => channel.receive(options(n))));
  stop.abort(reason);
  await channel.send("a"), await channel.send("b");
  assertEquals((await reads).map((read) => read.value ?? read.reason), ["a", reason, "b"]);

  stop = new AbortController();
  const sends = Promise.allSettled(range(3).map((n) => channel.send(n, options(n))));
  stop.abort(reason);
  assertEquals([await channel.receive(), await channel.receive()], [0, 2]);
  assertStrictEquals((await sends)[1].reason, reason);
});

Deno.test("channel: a signal is consulted only when the call would wait", async () => {
  const channel = new Channel({ capacity: 1 });
  const signal = AbortSignal.abort(new RangeError("stop"));
  await channel.send(1, { signal });
  await assertRejects(() => channel.send(2, { signal }), RangeError, "stop");
  assertEquals(await channel.receive({ signal }), 1);
  await assertRejects(() => channel.receive({ signal }), RangeError, "stop");
});

Deno.test("channel: close hands over the buffer, and gives senders their values back", async () => {
  const channel = new Channel({ capacity: 1 });
  await channel.send("kept");
  const waiting = channel.send("waiting");
  channel.close();
  assertEquals((await assertRejects(() => waiting, ChannelClosedError)).value, "waiting");
  assertEquals((await assertRejects(() => channel.send("late"), ChannelClosedError)).value, "late");
  assertEquals([channel.closed, channel.trySend(1)], [true, false]);
  assertEquals(await Array.fromAsync(channel), ["kept"]);
  assertEquals(channel.tryReceive(), { state: "closed" });
  await assertRejects(() => channel.receive(), ChannelClosedError);
});

Deno.test("channel: the first reason for closing reaches receivers and loops", async () => {
  const channel = new Channel();
  const waiting = [channel.receive(), Array.fromAsync(channel)].map(track);
  const reason = new RangeError("why");
  channel.close(reason);
  channel.close(new TypeError("ignored"));
  await assertRejects(() => channel.receive(), RangeError, "why");
  await assertRejects(() => Array.fromAsync(channel), RangeError, "why");
  assertEquals(waiting.map(({ value }) => value), [reason, reason]);
});

Deno.test("channel: using and await using close it", async () => {
  const [a, b] = [new Channel(), new Channel()];
  {
    using _a = a;
    await using _b = b;
  }
  assertEquals([a.closed, b.closed], [true, true]);
});

Deno.test("channel: return() ends a pending next() and swallows no later value", async () => {
  const channel = new Channel({ capacity: 1 });
  const values = channel[Symbol.asyncIterator]();
  assertEquals(await Promise.all([values.next(), values.return(), values.next()]), [
    DONE,
    DONE,
    DONE,
  ]);
  await channel.send("later");
  assertEquals([channel.closed, await channel.receive()], [false, "later"]);
});

Deno.test("channel: a stream reads no further than asked, and cancelling closes", async () => {
  const channel = new Channel({ capacity: 3 });
  for (const n of range(3)) await channel.send(n);
  const reader = channel.toReadableStream().getReader();
  assertEquals((await reader.read()).value, 0);
  await turn();
  assertEquals(channel.size, 2);
  await reader.cancel();
  assertEquals(await Array.fromAsync(channel.toReadableStream()), [1, 2]);
});

Deno.test("channel: 10,000 waits on one signal leave no listener", async () => {
  const { signal, listeners } = watchedSignal();
  const channel = new Channel();
  const reads = Promise.allSettled(range(10_000).map(() => channel.receive({ signal })));
  assertEquals(listeners.size, 1);
  for (const n of range(5000)) channel.trySend(n);
  channel.close();
  assertEquals((await reads).filter(({ status }) => status === "fulfilled").length, 5000);
  assertEquals(listeners.size, 0);
});

Deno.test("channel: a tight loop lets a timer run", async () => {
  const channel = new Channel({ capacity: 1 });
  let stopped = false;
  setTimeout(() => stopped = true, 10);
  for (let n = 0; !stopped && n < 1e8; n++) await channel.send(n), await channel.receive();
  assert(stopped);
});

Deno.test("channel: works as a source for pooledMap and deadline", async () => {
  const channel = new Channel({ capacity: 2 });
  Promise.all(range(6).map((n) => channel.send(n))).then(() => channel.close());
  const doubled = pooledMap(3, channel, (n) => Promise.resolve(n * 2));
  assertEquals(await Array.fromAsync(doubled), [0, 2, 4, 6, 8, 10]);

  using time = new FakeTime();
  const late = track(deadline(new Channel().receive(), 100));
  await time.tickAsync(100);
  await turn();
  assertEquals(late.value.name, "TimeoutError");
});

Deno.test("channel: bad arguments are refused by name", async () => {
  for (const capacity of [-1, 1.5, NaN, Infinity]) {
    assertThrows(() => new Channel({ capacity }), RangeError, `capacity must be`);
  }
  assertThrows(() => new Channel({ capacity: "3" }), TypeError, 'got "3"');
  assertThrows(() => new Channel({ size: 3 }), TypeError, 'unknown option "size"');
  assertThrows(() => new Channel(3), TypeError, "options must be");
  const { signal } = new AbortController();
  await assertRejects(() => new Channel().receive(signal), TypeError, "options must be");
  await assertRejects(() => new Channel().send(1, { signal: 1 }), TypeError, "signal must be");
});

const CARRIERS = {
  "an AbortController": (controller) => controller,
  "an object with other fields": ({ signal }) => ({ signal, retries: 3 }),
  "an object that inherits one": ({ signal }) => Object.create({ signal, log() {} }),
};

for (const [name, carry] of Object.entries(CARRIERS)) {
  Deno.test(`channel: send and receive take their signal from ${name}`, async () => {
    const controller = new AbortController();
    const options = carry(controller);
    const channel = new Channel({ capacity: 1 });
    await channel.send(1, options);
    assertEquals(await channel.receive(options), 1);
    const waits = [channel.receive(options), new Channel().send(2, options)].map(track);
    controller.abort(new RangeError());
    for (const { promise } of waits) await assertRejects(() => promise, RangeError);
  });
}
