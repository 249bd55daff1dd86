/**
 * Keeps a broker's topics, history, group positions and dead letters in one SQLite file, so
 * that a program carries on where it stopped. Built on `node:sqlite`.
 *
 * @example
 * ```ts
 * import { Broker } from "@sluice/broker";
 * import { sqlite } from "@sluice/broker/sqlite";
 *
 * const folder = await Deno.makeTempDir();
 * {
 *   await using broker = new Broker({ engine: sqlite(`${folder}/events.db`) });
 *   await broker.createGroup("workers", "jobs");
 *   await broker.publish("jobs", "resize"); // resolves once it is on disk
 * }
 * {
 *   await using broker = new Broker({ engine: sqlite(`${folder}/events.db`) });
 *   broker.subscribe("jobs", ({ payload }) => console.log(payload), { group: "workers" });
 * }
 * await Deno.remove(folder, { recursive: true });
 * ```
 *
 * @module
 */

import { fileURLToPath } from "node:url";
import { BOOLEAN, check, checkOptions, type Rule, type Rules } from "../../base/check.ts";
import { oneOf } from "../../base/rules.ts";
import { type Engine, OPEN } from "../../storage/engine.ts";
import { CODEC, type Codec } from "../codec/codec.ts";
import { openOwned, openShared } from "./open.ts";
import { OwnedStore } from "./owned.ts";
import { SharedStore } from "./shared/store.ts";

export type { Codec };

/** Options of {@linkcode sqlite}. */
export interface SqliteOptions {
  /** Replaces the default JSON codec. */
  codec?: Codec | undefined;
  /**
   * `"full"`, the default, survives a crash of the machine. `"normal"` is faster, and survives
   * only a crash of the process.
   */
  sync?: "full" | "normal" | undefined;
  /**
   * Lets any number of brokers use the file at once, in processes or threads of one machine. All of
   * them have to set it, and the file has to be on a local disk.
   */
  shared?: boolean | undefined;
}

const OPTIONS: Rules = { codec: CODEC, sync: oneOf("full", "normal"), shared: BOOLEAN };
const PATH: Rule = {
  allowed: "a file's path or file: URL",
  is: (path) =>
    path instanceof URL
      ? path.protocol === "file:"
      : typeof path === "string" && /^[^\0]+$/.test(path),
};

/**
 * An engine that keeps everything in the file at `path`, which one broker owns at a time unless it
 * is `shared`. `new Broker` opens or creates the file, and throws if it cannot.
 */
export function sqlite(path: string | URL, options?: SqliteOptions): Engine {
  check(path, PATH, "the path", "use SQLite");
  checkOptions(options, OPTIONS, "use SQLite");
  const { codec, sync = "full", shared } = options ?? {};
  const file = fileOf(path);
  if (shared && file === ":memory:") {
    throw new TypeError('Cannot use SQLite: a shared store needs a file, and not ":memory:"');
  }
  if (shared) return { [OPEN]: (host) => new SharedStore(openShared(file, sync), codec, host) };
  return { [OPEN]: (host) => new OwnedStore(openOwned(file, sync), codec, host) };
}

/** Some runtimes' SQLite reads a name that starts with "file:" as a URL, and others' does not. */
function fileOf(path: string | URL): string {
  if (typeof path !== "string" || path.startsWith("file:/")) return fileURLToPath(path);
  // `fileURLToPath` would take a relative one for absolute.
  return path.startsWith("file:") ? decodeURIComponent(path.slice(5).split(/[?#]/)[0]!) : path;
}
