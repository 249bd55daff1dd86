import { assertEquals } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { tempDir } from "../support/process.ts";
import { turns } from "../support/waiting.ts";

export const MINUTE = 60_000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

/** More turns of the event loop than a chain of commits in these tests takes. */
const QUIET_TURNS = 30;

/** A test under fake time, which starts at a midnight in UTC. */
export function test(name, run, engines = ["memory", "sqlite"]) {
  for (const engine of engines) {
    Deno.test(`recipes, ${engine}: ${name}`, async () => {
      using dir = tempDir();
      using time = new FakeTime();
      time.tick(DAY - Date.now() % DAY);
      const start = Date.now();
      const errors = [];
      let broker;

      /** Returns a new broker. The one before it is cut short. */
      async function open(options = {}) {
        await broker?.close({ timeout: 0 });
        return broker = new Broker({
          engine: engine === "sqlite"
            ? sqlite(`${dir.path}/store.db`, { sync: "normal" })
            : undefined,
          onEvent: (event) => event.type === "error" && errors.push(event.description),
          ...options,
        });
      }

      /** Lets up to 24 days pass, a timer at a time. */
      async function pass(ms = 0) {
        let over = false;
        setTimeout(() => over = true, ms);
        await turns(QUIET_TURNS);
        while (!over) {
          time.next();
          await turns(QUIET_TURNS);
        }
      }

      try {
        await run({ open, pass, start, elapsed: () => Date.now() - start });
      } finally {
        await broker?.close({ timeout: 0 });
      }
      assertEquals(errors, []);
    });
  }
}

export const durableTest = (name, run) => test(name, run, ["sqlite"]);

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Returns an array that fills with a subscription's payloads. */
export function collect(broker, topic, options = {}) {
  const payloads = [];
  broker.subscribe(topic, ({ payload }) => payloads.push(payload), options);
  return payloads;
}
