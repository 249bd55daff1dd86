// A chat server: a topic per room, streamed as server-sent events. A browser that loses its
// connection resumes where it was, and one that stops reading is skipped, not waited for.
//
//   deno run --allow-net=127.0.0.1 examples/chat.ts [port = 8000]

import { Broker } from "@sluice/broker";
import { PAGE } from "./chat_page.ts";

const MAX_BODY = 4096;

const broker = new Broker<{ [room: `room.${string}`]: { name: string; text: string } }>({
  defaults: { capacity: 100, retention: { messages: 200 } },
  maxTopics: 1000,
});

function listen(room: `room.${string}`, lastId: string | null): Response {
  const from = lastId ? { after: lastId } : "earliest";
  const subscription = broker.subscribe(room, { from, slow: "skip" });
  const cancelled = new AbortController();
  // The stream pulls only as fast as the socket takes, so a stuck client just falls behind.
  const events = new ReadableStream<string>({
    start: (stream) => stream.enqueue("retry: 500\n\n"),
    async pull(stream): Promise<void> {
      const message = await subscription.receive({ signal: cancelled.signal });
      if (message === undefined) return stream.close();
      const { id, payload, skipped } = message;
      // JSON has no raw line ends, so no text can pass for an event of its own.
      stream.enqueue(`id: ${id}\ndata: ${JSON.stringify({ ...payload, skipped })}\n\n`);
    },
    cancel(): void {
      cancelled.abort();
      subscription.unsubscribe();
    },
  });
  return new Response(events.pipeThrough(new TextEncoderStream()), {
    headers: { "content-type": "text/event-stream", "cache-control": "no-store" },
  });
}

async function post(room: `room.${string}`, request: Request): Promise<Response> {
  if (!(Number(request.headers.get("content-length") ?? NaN) <= MAX_BODY)) {
    return new Response(`A message needs a length of at most ${MAX_BODY} bytes`, { status: 413 });
  }
  const { name, text } = await request.json().catch(() => null) ?? {};
  if (typeof name !== "string" || typeof text !== "string") {
    return new Response("Send JSON with the strings name and text", { status: 400 });
  }
  return Response.json(await broker.publish(room, { name, text }));
}

Deno.serve({
  hostname: "127.0.0.1",
  port: Number(Deno.args[0] ?? 8000),
  onListen: ({ port }) => console.log(`Open http://127.0.0.1:${port}/?room=lobby in two tabs`),
}, async (request) => {
  const { pathname, searchParams } = new URL(request.url);
  if (pathname === "/") return new Response(PAGE, { headers: { "content-type": "text/html" } });
  if (pathname !== "/messages") return new Response("Not found", { status: 404 });
  const room = `room.${searchParams.get("room") ?? "lobby"}` as const;
  try {
    return request.method === "POST"
      ? await post(room, request)
      : listen(room, request.headers.get("last-event-id"));
  } catch (error) {
    // The broker refuses a bad room name with a TypeError, and one room too many with a RangeError.
    return new Response(String(error), { status: error instanceof TypeError ? 400 : 503 });
  }
});
