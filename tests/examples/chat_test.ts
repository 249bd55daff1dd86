import { assert, assertEquals } from "@std/assert";
import { range } from "../support/data.ts";
import { startDeno } from "../support/process.ts";
import { until } from "../support/waiting.ts";

async function startChat() {
  const child = startDeno(["run", "--allow-net=127.0.0.1", "examples/chat.ts", "0"]);
  const [, port] = await until(() => child.output.stdout.match(/:(\d+)\//));
  const url = (room) => `http://127.0.0.1:${port}/messages?${new URLSearchParams({ room })}`;
  return {
    ...child,
    port: Number(port),
    async post(room, text) {
      const body = JSON.stringify({ name: "a", text });
      const response = await fetch(url(room), { method: "POST", body });
      return { status: response.status, body: await response.text() };
    },
    async listen(room, headers = {}) {
      const response = await fetch(url(room), { headers });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let text = "";
      return {
        async next() {
          let event;
          while (!(event = text.match(/^id: (.*)\ndata: (.*)\n\n/m))) {
            text += (await reader.read()).value;
          }
          text = text.slice(event.index + event[0].length);
          return { id: event[1], ...JSON.parse(event[2]) };
        },
        [Symbol.asyncDispose]: () => reader.cancel(),
      };
    },
  };
}

Deno.test("chat: rooms are apart, text stays text, and a client resumes", async () => {
  await using chat = await startChat();
  const forged = "hi\n\nid: 1\ndata: {}\n\n<b>";
  for (const [room, text] of [["a", forged], ["b", "other"], ["a", "2"]]) {
    await chat.post(room, text);
  }
  await using first = await chat.listen("a");
  const { id, text } = await first.next();
  assertEquals(text, forged);
  await using resumed = await chat.listen("a", { "last-event-id": id });
  await chat.post("a", "3");
  assertEquals([(await resumed.next()).text, (await resumed.next()).text], ["2", "3"]);
  assertEquals((await chat.post(">", "everyone")).status, 400);
  assertEquals((await chat.post("a", 5)).status, 400);
  assertEquals((await chat.post("a", "x".repeat(5000))).status, 413);
});

Deno.test("chat: a client that stops reading is skipped, and hurts no one", async () => {
  await using chat = await startChat();
  using stuck = await Deno.connect({ hostname: "127.0.0.1", port: chat.port });
  await stuck.write(new TextEncoder().encode("GET /messages?room=a HTTP/1.1\r\nHost: a\r\n\r\n"));
  await stuck.read(new Uint8Array(1));
  await using healthy = await chat.listen("a");
  // Enough to fill the socket's buffers, and then the room.
  for (const _ of range(60)) {
    await Promise.all(range(50).map(() => chat.post("a", "x".repeat(4000))));
    for (const _ of range(50)) assertEquals((await healthy.next()).skipped, 0);
  }
  await chat.post("a", "the end");
  let [tail, skipped] = ["", false];
  for (const bytes = new Uint8Array(65536); !tail.includes("the end");) {
    tail = tail.slice(-20) + new TextDecoder().decode(bytes.subarray(0, await stuck.read(bytes)));
    skipped ||= /"skipped":[1-9]/.test(tail);
  }
  assert(skipped);
});
