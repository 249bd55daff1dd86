// For `deno serve --parallel`. A POST publishes its body. A GET streams the name of the thread
// that serves it, and then a line for each update.

import { open } from "./program.ts";

const broker = open(Deno.args[0]);
const thread = crypto.randomUUID();

async function* updates(subscription) {
  await subscription.ready;
  yield `${thread}\n`;
  for await (const { payload } of subscription) yield `${payload}\n`;
}

export default {
  async fetch(request) {
    if (request.method === "GET") {
      const lines = ReadableStream.from(updates(broker.subscribe("updates")));
      return new Response(lines.pipeThrough(new TextEncoderStream()));
    }
    const { offset } = await broker.publish("updates", await request.text());
    return Response.json({ thread, offset });
  },
};
