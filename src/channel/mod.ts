/**
 * Bounded channels and a Go-style `select`, without the broker.
 *
 * @example
 * ```ts
 * import { after, Channel, select } from "@sluice/broker/channel";
 *
 * const results = new Channel<number>();
 * results.send(42);
 *
 * const picked = await select({ result: results, timeout: after(1000) });
 * console.log(picked.key, picked.value); // result 42
 * ```
 *
 * @module
 */

export type { Selectable } from "./case.ts";
export { after } from "./cases.ts";
export {
  Channel,
  type ChannelOptions,
  type ChannelReceiveOptions,
  type ChannelReceiveResult,
  type ChannelSendOptions,
  type WaitOptions,
} from "./channel.ts";
export { ChannelClosedError } from "./errors.ts";
export {
  type CaseResult,
  select,
  type SelectCase,
  type SelectOptions,
  type SelectResult,
  trySelect,
} from "./select.ts";
