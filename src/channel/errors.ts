import { shareAcrossCopies } from "../base/copies.ts";

/** A send found its channel closed, or a receive found it closed and drained. */
export class ChannelClosedError extends Error {
  /** The value that was not sent. Absent when a receive failed. */
  declare readonly value?: unknown;

  /** Creates the error, with the unsent value if there is one. */
  constructor(message: string, ...unsent: [value?: unknown]) {
    super(message);
    this.name = "ChannelClosedError";
    if (unsent.length > 0) this.value = unsent[0];
  }
}

shareAcrossCopies(ChannelClosedError, "ChannelClosedError");

export function closedToSender(value: unknown): ChannelClosedError {
  return new ChannelClosedError("Cannot send to a closed channel", value);
}

export function closedToReceiver(): ChannelClosedError {
  return new ChannelClosedError("Cannot receive from a closed channel");
}
