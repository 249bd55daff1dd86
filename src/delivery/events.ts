import { dataOf, type Letter, type MessageData } from "../storage/entry.ts";

/** A message that a subscription has given up on. */
export interface DeadLetter<Data extends MessageData = MessageData> {
  /** The message's data. */
  readonly message: Data;
  /** The name of the subscription. */
  readonly subscription: string;
  /** What the last attempt failed with. */
  readonly error: unknown;
  /** How many attempts were made. */
  readonly attempts: number;
  /** When it was given up on, in milliseconds since the epoch. */
  readonly failedAt: number;
}

export function deadLetterOf({ entry, ...rest }: Letter): DeadLetter {
  return { message: dataOf(entry), ...rest };
}

/** Something worth knowing has happened. A union on `type`, each with a one-line description. */
export type BrokerEvent =
  & { readonly description: string }
  & (
    | {
      readonly type: "retry";
      readonly subscription: string;
      readonly message: MessageData;
      readonly error: unknown;
      readonly delay: number;
    }
    | { readonly type: "dead-letter"; readonly letter: DeadLetter }
    | {
      readonly type: "skip";
      readonly subscription: string;
      readonly topic: string;
      readonly count: number;
    }
    | { readonly type: "stall"; readonly topic: string; readonly subscriptions: readonly string[] }
    | {
      readonly type: "abandoned";
      readonly count: number;
      readonly subscriptions: readonly string[];
    }
    | { readonly type: "error"; readonly error: unknown; readonly subscription?: string }
  );
