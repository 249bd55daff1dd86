import type { Host } from "../../storage/engine.ts";
import type { Codec } from "../codec/codec.ts";
import type { Api } from "./api.ts";
import type { KeyValue } from "./key_value.ts";
import type { Scheduler } from "./scheduler.ts";
import type { NatsTopic } from "./topic.ts";

/** What the parts of one broker's engine share. */
export interface Context {
  readonly api: Api;
  readonly prefix: string;
  readonly replicas: number;
  readonly codec: Codec | undefined;
  readonly host: Host;
  readonly scheduler: Scheduler;
  /** What groups agreed on, spent attempts, and the payloads of dead letters. */
  readonly records: KeyValue;
  /** The topics that have been used, and not forgotten. */
  readonly topics: Set<NatsTopic>;
  /** How many drains are under way, during which cursors stop at the ends that are known. */
  aiming: number;
}

export function wakeAll({ topics }: Context): void {
  for (const { partitions } of topics) for (const partition of partitions) partition.wake();
}
