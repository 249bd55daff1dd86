// The span "process <topic>", from each hand-over of a message or a batch until its verdict.

import type { MemberObserver, Outcome } from "../delivery/telemetry.ts";
import type { Handler, Message } from "../delivery/types.ts";
import type { Entry } from "../storage/entry.ts";
import type { Attributes } from "./api.ts";
import { BATCH_SIZE, GROUP, operationOn, placeOf, SUBSCRIPTION } from "./attributes.ts";
import type { Operation } from "./operation.ts";
import type { Signals } from "./signals.ts";

/** The SDK's default limit. Deno has none. */
const MAX_LINKS = 128;

export class Attempts implements MemberObserver {
  readonly name: string | undefined;
  readonly #signals: Signals;
  readonly #labels: Attributes = {};
  readonly #details: Attributes = {};
  readonly #open = new WeakMap<Message, Operation>();

  constructor(signals: Signals, group: string | undefined, name: string | undefined) {
    const subscription = group ?? name;
    this.name = name;
    this.#signals = signals;
    if (subscription !== undefined) this.#labels[SUBSCRIPTION] = subscription;
    if (group !== undefined) this.#labels[GROUP] = group;
    if (group !== undefined && name !== undefined) this.#details["sluice.member"] = name;
  }

  delivered(message: Message, batch: readonly Entry[] | undefined): void {
    const signals = this.#signals;
    const labels = { ...operationOn(message.topic, "process"), ...this.#labels };
    signals.count("process", batch?.length ?? 1, labels);
    signals.guard(() => this.#open.set(message, this.#start(message, batch, labels)));
  }

  #start(message: Message, batch: readonly Entry[] | undefined, labels: Attributes): Operation {
    const signals = this.#signals;
    // Not the active context, which is that of whoever subscribed, or woke the subscription.
    const { propagation, ROOT_CONTEXT } = signals.api;
    const details = { ...this.#details, "sluice.attempt": message.attempt };
    if (batch === undefined) {
      const parent = propagation.extract(ROOT_CONTEXT, message.headers);
      Object.assign(details, placeOf(message));
      return signals.start("process", { parent, links: [], labels, details });
    }
    // The messages of one `publishAll` have the same sender.
    const senders = batch.flatMap(({ headers }) => signals.senderOf(headers));
    const links = [...new Map(senders.map((sender) => [sender.spanId, sender])).values()];
    return signals.start("process", {
      parent: ROOT_CONTEXT,
      links: links.slice(0, MAX_LINKS),
      labels,
      details: { ...details, [BATCH_SIZE]: batch.length },
    });
  }

  failedInPart(batch: Message, error: unknown): void {
    this.#signals.guard(() => this.#open.get(batch)?.fail(error));
  }

  ended(message: Message, outcome: Outcome, error: unknown): void {
    const operation = this.#open.get(message);
    if (operation === undefined) return;
    this.#open.delete(message);
    this.#signals.guard(() => {
      operation.label({ "sluice.outcome": outcome });
      if (outcome !== "acknowledged" && outcome !== "returned") operation.fail(error);
    });
    this.#signals.guard(() => operation.end());
  }

  wrap(handler: Handler): Handler {
    const signals = this.#signals;
    return (message) => {
      const operation = this.#open.get(message);
      // The handler runs once, and ends its own way, whatever the context manager does.
      let outcome: { value: unknown } | { error: unknown } | undefined;
      const call = () => {
        try {
          return outcome ??= { value: handler(message) };
        } catch (error) {
          return outcome = { error };
        }
      };
      if (operation) signals.guard(() => signals.api.context.with(operation.context, call));
      const result = call(); // It has run already, unless the context manager has failed.
      if ("error" in result) throw result.error;
      return result.value;
    };
  }
}
