import { assertEquals } from "@std/assert";
import { fileURLToPath } from "node:url";
import { joinInThread } from "../../brokers/shared_file.ts";
import { ROOT, startProcess } from "../../support/process.ts";
import { heard, sideFiles, test } from "./support.ts";

const SCRIPT = fileURLToPath(new URL("confined.ts", import.meta.url));

for (const kind of ["absolute", "relative"]) {
  test(`permission for its folder is enough: ${kind} path`, async ({ folder, open }) => {
    const data = `${folder}/data`;
    Deno.mkdirSync(data);
    const address = `${data}/store.db`;
    await using doomed = await joinInThread({ address });
    await doomed.subscribe({ group: "g" });
    {
      await using publisher = open({}, address);
      await publisher.publish("t", "first");
    }
    await doomed.receive();

    const allowed = kind === "absolute" ? data : "data";
    await using child = startProcess(Deno.execPath(), [
      ...["run", "--no-prompt", "--config", `${ROOT}deno.json`],
      ...[`--allow-read=${allowed}`, `--allow-write=${allowed}`],
      ...[SCRIPT, `${allowed}/store.db`],
    ], { cwd: folder });
    await heard(child, "joined");
    doomed.lose();
    const { code, stdout, stderr } = await child.done;
    assertEquals([code, stdout, stderr], [0, "joined\nfirst\nsecond\n", ""]);
    assertEquals(sideFiles(data), []);
  });
}
