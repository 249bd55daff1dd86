// Fedify's own tests of a message queue: `deno task fedify`. The name of this file keeps it, and
// so Fedify's packages, out of `deno task test`.

import { fileURLToPath } from "node:url";
import { testMessageQueue } from "@fedify/testing";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { runDeno, tempDir } from "../../support/process.ts";
import { importRecipe, sourceOf } from "../source.ts";

const { fedifyQueue } = await importRecipe("integrations", "Fedify");

for (const name of ["memory", "sqlite"]) {
  Deno.test(`${name}: the adapter passes testMessageQueue`, async () => {
    using dir = tempDir();
    const engine = name === "sqlite" ? sqlite(`${dir.path}/store.db`) : undefined;
    await using broker = new Broker({ engine });
    await testMessageQueue(() => fedifyQueue(broker), ({ controller }) => controller.abort(), {
      testOrderingKey: true,
    });
  });
}

Deno.test("the adapter has the type of a MessageQueue", async () => {
  using dir = tempDir();
  const path = `${dir.path}/adapter.ts`;
  Deno.writeTextFileSync(
    path,
    `${sourceOf("integrations", "Fedify")}
    import type { MessageQueue } from "@fedify/fedify";
    fedifyQueue satisfies (broker: Broker) => Promise<MessageQueue>;`,
  );
  const config = fileURLToPath(new URL("deno.json", import.meta.url));
  const { code, stderr } = await runDeno(["check", "--config", config, path]);
  if (code !== 0) throw new Error(stderr);
});
