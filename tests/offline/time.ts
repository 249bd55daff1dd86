// Stands in for the part of @std/testing/time that the tests use, where JSR is out of reach.

import FakeTimers from "@sinonjs/fake-timers";

const realSetTimeout = setTimeout;

export class FakeTime {
  #clock = FakeTimers.install({
    now: Date.now(),
    toFake: ["Date", "setTimeout", "clearTimeout", "setInterval", "clearInterval"],
  });

  get now() {
    return this.#clock.now;
  }

  tick(ms = 0) {
    this.#clock.tick(ms);
  }

  next() {
    if (this.#clock.countTimers() === 0) return false;
    this.#clock.next();
    this.#clock.tick(0); // Timers that are due at the same moment fire together.
    return true;
  }

  // Like the real ones, these flush promises once and then jump.
  async tickAsync(ms = 0) {
    await new Promise((resolve) => realSetTimeout(resolve, 0));
    this.tick(ms);
  }

  async nextAsync() {
    await new Promise((resolve) => realSetTimeout(resolve, 0));
    return this.next();
  }

  [Symbol.dispose]() {
    this.#clock.uninstall();
  }
}
