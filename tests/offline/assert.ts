// Stands in for the part of @std/assert that the tests use, where JSR is out of reach.

import strict, { AssertionError } from "node:assert/strict";

export { AssertionError };

export function assert(value, message = "Expected a truthy value") {
  if (!value) throw new AssertionError({ message });
}

export function assertEquals(actual, expected, message?) {
  strict.deepEqual(actual, expected, ...message ? [message] : []);
}

export function assertStrictEquals(actual, expected) {
  strict.equal(actual, expected);
}

export function assertInstanceOf(actual, Class) {
  assert(actual instanceof Class, `Expected an instance of ${Class.name}, got ${actual}`);
}

export function assertMatch(actual, pattern) {
  strict.match(actual, pattern);
}

export function assertStringIncludes(actual, part) {
  assert(actual.includes(part), `Expected "${actual}" to include "${part}"`);
}

function checked(error, Class, part) {
  if (Class === undefined) return error;
  assertInstanceOf(error, Error);
  assertInstanceOf(error, Class);
  if (part !== undefined) assertStringIncludes(error.message, part);
  return error;
}

export function assertThrows(run, Class?, part?) {
  try {
    run();
  } catch (error) {
    return checked(error, Class, part);
  }
  assert(false, "Expected the function to throw");
}

export async function assertRejects(run, Class?, part?) {
  let promise;
  try {
    promise = run();
  } catch {
    assert(false, "Expected the function to reject, but it threw");
  }
  assert(typeof promise?.then === "function", "Expected the function to return a promise");
  try {
    await promise;
  } catch (error) {
    return checked(error, Class, part);
  }
  assert(false, "Expected the function to reject");
}
