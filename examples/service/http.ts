// Reading requests, and streaming updates.

import { Buffer } from "node:buffer";
import type { Message, Subscription } from "@sluice/broker";

const MAX_BODY = 16_384;

/** An error that is the caller's to mend, and is shown to them. */
export class Refusal extends Error {
  constructor(readonly status: number, message: string) {
    super(message);
  }
}

export async function readBody(request: Request): Promise<string> {
  let body = Buffer.alloc(0);
  for await (const chunk of request.body ?? []) {
    body = Buffer.concat([body, chunk]);
    if (body.length > MAX_BODY) throw new Refusal(413, `Send at most ${MAX_BODY} bytes`);
  }
  return body.toString();
}

export function parseJson(body: string): Record<string, unknown> {
  try {
    return JSON.parse(body) ?? {};
  } catch {
    throw new Refusal(400, "Send a JSON object");
  }
}

export function checkEmail(email: unknown): string {
  const pattern = /^[^\s\p{C}@]{1,64}@[^\s\p{C}@]{1,255}$/u;
  if (typeof email === "string" && pattern.test(email)) return email;
  throw new Refusal(400, "email must be a mail address");
}

/** Returns the webhook's id. The signature covers it, or a copy could be sent under a new one. */
export async function verifyWebhook(headers: Headers, body: string, secret: string) {
  const id = headers.get("webhook-id") ?? "";
  if (!/^[\w-]{1,100}$/.test(id)) throw new Refusal(400, "Send a webhook-id such as evt_1");
  const hmac = { name: "HMAC", hash: "SHA-256" };
  const key = await crypto.subtle.importKey("raw", Buffer.from(secret), hmac, false, ["verify"]);
  const signature = Buffer.from(headers.get("webhook-signature") ?? "", "hex");
  if (await crypto.subtle.verify(hmac, key, signature, Buffer.from(`${id}.${body}`))) return id;
  throw new Refusal(401, "The webhook-signature does not match");
}

/** Server-sent events, which are read from the subscription only as fast as the socket takes. */
export function eventStream(subscription: Subscription<Message<string>>): Response {
  const events = new ReadableStream<string>({
    start: (stream) => stream.enqueue("retry: 500\n\n"),
    async pull(stream): Promise<void> {
      const message = await subscription.receive();
      if (message === undefined) return stream.close();
      const { id, payload: text, skipped } = message;
      // JSON has no raw line ends, so no text can pass for an event of its own.
      stream.enqueue(`id: ${id}\ndata: ${JSON.stringify({ text, skipped })}\n\n`);
    },
    cancel: () => subscription.unsubscribe(),
  });
  return new Response(events.pipeThrough(new TextEncoderStream()), {
    headers: { "content-type": "text/event-stream", "cache-control": "no-store" },
  });
}
