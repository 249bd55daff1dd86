// Runs against whichever of the real packages and their stand-ins is in use, so the two agree.

import * as std from "@std/assert";
import { deadline, pooledMap } from "@std/async";
import { FakeTime } from "@std/testing/time";

const boom = () => {
  throw new RangeError("boom");
};
const bust = () => Promise.reject(new RangeError("bust"));

const WRONG = {
  "assert of 0": () => std.assert(0),
  "assertEquals across types": () => std.assertEquals([1], ["1"]),
  "assertEquals with an extra key": () => std.assertEquals({ a: 1 }, { a: 1, b: undefined }),
  "assertEquals across classes": () => std.assertEquals(new (class A {})(), {}),
  "assertEquals of maps": () => std.assertEquals(new Map([[1, 2]]), new Map([[1, 3]])),
  "assertStrictEquals of copies": () => std.assertStrictEquals({}, {}),
  "assertInstanceOf": () => std.assertInstanceOf(new Error(), TypeError),
  "assertMatch": () => std.assertMatch("abc", /d/),
  "assertStringIncludes": () => std.assertStringIncludes("abc", "d"),
  "assertThrows without a throw": () => std.assertThrows(() => {}),
  "assertThrows of another class": () => std.assertThrows(boom, TypeError),
  "assertThrows of another text": () => std.assertThrows(boom, RangeError, "bust"),
  "assertRejects of a success": () => std.assertRejects(() => Promise.resolve()),
  "assertRejects of a throw": () => std.assertRejects(boom),
  "assertRejects of another class": () => std.assertRejects(bust, TypeError),
  "assertRejects of another text": () => std.assertRejects(bust, RangeError, "boom"),
};

for (const [name, run] of Object.entries(WRONG)) {
  Deno.test(`std: ${name} fails`, async () => {
    const error = await Promise.try(run).then(() => undefined, (error) => error);
    if (!(error instanceof std.AssertionError)) throw new Error(`It gave ${error}`);
  });
}

Deno.test("std: FakeTime moves only when told to, and deadline follows it", async () => {
  using time = new FakeTime();
  const start = Date.now();
  const late = deadline(new Promise(() => {}), 50).catch((error) => error.name);
  await time.tickAsync(49);
  std.assertEquals(await time.nextAsync(), true);
  std.assertEquals([await late, Date.now() - start, time.next()], ["TimeoutError", 50, false]);
});

Deno.test("std: pooledMap keeps order and its limit", async () => {
  let [running, most] = [0, 0];
  const doubled = await Array.fromAsync(pooledMap(2, [1, 2, 3, 4], async (n) => {
    most = Math.max(most, ++running);
    await new Promise(setImmediate);
    running--;
    return n * 2;
  }));
  std.assertEquals([doubled, most], [[2, 4, 6, 8], 2]);
});
