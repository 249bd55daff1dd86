// Runs this folder's tests on a shared SQLite file. The files of the same names in tests/nats run
// them on NATS, side by side, since there they spend most of their time waiting.

import { DatabaseSync } from "node:sqlite";
import { tempDir } from "../support/process.ts";
import { turns, until } from "../support/waiting.ts";
import "./assignment.ts";
import "./groups.ts";
import { runOn } from "./harness.ts";
import "./jobs.ts";
import "./keys.ts";
import "./schedules.ts";
import { join, joinInThread } from "./shared_file.ts";
import "./sharing.ts";
import "./workers.ts";

const COUNT = `SELECT count(*) AS count FROM messages
  WHERE id >> 43 IN (SELECT id FROM partitions WHERE topic = ?)`;

runOn({
  name: "shared sqlite",
  traits: ["assigned"],
  noticesIn: 450,
  prepare() {
    const dir = tempDir();
    const file = { address: `${dir.path}/store.db` };
    let first;
    return {
      join(options) {
        const peer = join(file, options);
        first ??= peer.broker;
        return peer;
      },
      joinDoomed: () => joinInThread(file),
      entrance: [import.meta.resolve("./shared_file.ts"), file.address],
      foundGroup: (order) => first.createGroup("g", "t", { order }),
      flush: () => turns(2),
      attemptIsRecorded: () => until(async () => (await first.pending())[0]?.attempts),
      stored(topic) {
        using db = new DatabaseSync(file.address, { readOnly: true });
        return db.prepare(COUNT).get(topic).count;
      },
      [Symbol.dispose]: dir[Symbol.dispose],
    };
  },
});
