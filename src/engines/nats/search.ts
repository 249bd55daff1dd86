// Some questions about a stream can be put only to a consumer, so a temporary one is made.

import { randomToken } from "../../storage/ids.ts";
import type { Api } from "./api.ts";
import type { NatsMessage } from "./client.ts";
import { consumerName } from "./format.ts";
import { type ConsumerInfo, createConsumer, deleteConsumer, NANOS_PER_MS } from "./jetstream.ts";

const SILENCE_MS = 2000;

export async function withSearch<T>(
  api: Api,
  stream: string,
  config: object,
  work: (search: ConsumerInfo) => T | Promise<T>,
): Promise<T> {
  const name = consumerName("x", randomToken(), 0);
  const search = await createConsumer(api, stream, name, {
    ...config,
    ack_policy: "none",
    headers_only: true,
    mem_storage: true,
    inactive_threshold: 10_000 * NANOS_PER_MS,
  });
  try {
    return await work(search);
  } finally {
    await deleteConsumer(api, stream, name);
  }
}

/** Reads up to `count` messages. Returns `false` if the server falls silent before the last. */
export async function readHeaders(
  api: Api,
  stream: string,
  search: ConsumerInfo,
  count: number,
  onMessage: (message: NatsMessage) => void,
): Promise<boolean> {
  if (count <= 0) return true;
  const { link } = api;
  const inbox = link.newInbox();
  const done = Promise.withResolvers<void>();
  let left = count;
  let expected = 0;
  const pull = () => {
    expected = Math.min(left, search.config.max_batch ?? left);
    const request = JSON.stringify({ batch: expected, no_wait: true });
    link.publish(api.subject(`CONSUMER.MSG.NEXT.${stream}.${search.name}`), request, inbox);
  };
  const subscription = link.subscribe(inbox, (message) => {
    if (message.reply) {
      onMessage(message);
      left--;
    } else if ([404, 408].includes(message.headers?.code ?? 0)) {
      left = 0; // There are no more.
    }
    if (left === 0 || !message.reply) done.resolve();
    else if (--expected === 0) pull();
  });
  pull();
  for (let before = Infinity; left > 0 && left < before;) {
    before = left;
    await link.sleep(SILENCE_MS, done.promise);
  }
  subscription.unsubscribe();
  return left === 0;
}
