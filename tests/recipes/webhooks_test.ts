import { assertEquals } from "@std/assert";
import { importRecipe } from "./source.ts";
import { collect, DAY, durableTest, test } from "./support.ts";

const { webhookHandler } = await importRecipe("recipes", "Webhooks, taken once");

const WORKERS = { group: "webhooks", order: "none" };

/** Returns a function that posts a webhook, and resolves with the status. */
async function endpoint(broker) {
  const handle = await webhookHandler(broker, (_, body) => Promise.resolve(body !== "forged"));
  return async (id, body) => {
    const headers = id ? { "webhook-id": id } : {};
    return (await handle(new Request("http://localhost/", { method: "POST", headers, body })))
      .status;
  };
}

test("a webhook is taken once for three days", async ({ open, pass }) => {
  const broker = await open();
  const post = await endpoint(broker);
  assertEquals(await Promise.all([post("a", "first"), post("a", "first")]), [204, 204]);
  const got = collect(broker, "webhooks", WORKERS);
  await pass(3 * DAY - 1);
  assertEquals([await post("a", "repeat"), await post("b", "other")], [204, 204]);
  await pass(2);
  await post("a", "too late");
  await pass();
  assertEquals(got, ["first", "other", "too late"]);
});

durableTest("a webhook is taken once through a restart", async ({ open, pass }) => {
  await (await endpoint(await open()))("a", "first");
  await pass(2 * DAY);
  const broker = await open();
  assertEquals(await (await endpoint(broker))("a", "repeat"), 204);
  const got = collect(broker, "webhooks", WORKERS);
  await pass();
  assertEquals(got, ["first"]);
});

test("a webhook that is refused can come again", async ({ open, pass }) => {
  const broker = await open({ topics: { webhooks: { capacity: 1 } } });
  const post = await endpoint(broker);
  assertEquals([await post("a", "forged"), await post(null, "no id")], [400, 400]);
  assertEquals([await post("a", "a"), await post("b", "b"), await post("a", "a")], [204, 503, 204]);
  const got = collect(broker, "webhooks", WORKERS);
  await pass();
  assertEquals(await post("b", "b"), 204);
  await pass();
  assertEquals(got, ["a", "b"]);
});
