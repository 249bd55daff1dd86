import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { tempDir } from "../support/process.ts";
import { turns } from "../support/waiting.ts";

export const open = (path, options = {}) => new Broker({ engine: sqlite(path), ...options });

export const IMPORTS = `import { Broker } from "@sluice/broker";
  import { sqlite } from "@sluice/broker/sqlite";`;

/** The start of a script that has the store open as `broker`. */
export const opener = (path, options = {}) =>
  `${IMPORTS}
  await using broker = new Broker({
    ...${JSON.stringify(options)},
    engine: sqlite(${JSON.stringify(path)}),
  });`;

/** For a script: limits the size of the files that it writes from now on. Linux only. */
export const LIMIT = `const limit = (size) => new Deno.Command("prlimit", {
  args: ["--pid=" + Deno.pid, "--core=0", "--fsize=" + size + ":"],
}).outputSync();`;
export const NOT_LINUX = Deno.build.os !== "linux";

export function test(name, run, ignore = false) {
  Deno.test(`sqlite: ${name}`, { ignore }, async () => {
    using dir = tempDir();
    await run(`${dir.path}/store.db`, dir.path);
  });
}

/** Runs one statement on a store that is closed, and returns its rows. */
export function execute(path, sql) {
  const db = new DatabaseSync(path);
  try {
    return db.prepare(sql).all().map((row) => ({ ...row }));
  } finally {
    db.close();
  }
}

/** For the conformance suite. */
export const rigOf = (name, traits, engineOptions) => ({
  name,
  traits,
  prepare() {
    const dir = tempDir();
    const path = `${dir.path}/store.db`;
    return {
      engine: (options) => sqlite(path, { sync: "normal", ...engineOptions, ...options }),
      quiet: () => turns(8),
      dispose: dir[Symbol.dispose],
    };
  },
});
