import { sqlite } from "@sluice/broker/sqlite";
import { conform } from "../conformance/mod.ts";
import { tempDir } from "../support/process.ts";
import { turns } from "../support/waiting.ts";

conform({
  name: "sqlite",
  traits: ["durable", "owner"],
  prepare() {
    const dir = tempDir();
    return {
      engine: (options) => sqlite(`${dir.path}/store.db`, { sync: "normal", ...options }),
      quiet: () => turns(8),
      dispose: dir[Symbol.dispose],
    };
  },
});
