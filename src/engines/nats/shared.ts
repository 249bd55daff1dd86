import type { Codec } from "../codec/codec.ts";
import type { Host } from "../../storage/host.ts";
import type { Topic } from "../../storage/topic.ts";
import type { Api } from "./api.ts";
import type { Chores } from "./chores.ts";
import type { Partition } from "./partition.ts";
import type { Shelf } from "./shelf.ts";

export interface UsedTopic extends Topic {
  readonly partitions: readonly Partition[];
  released(partition: Partition): void;
  ends(patient: boolean): Promise<number[]>;
  forget(): void;
}

/** What the parts of one broker's engine share. */
export interface Shared {
  readonly api: Api;
  readonly prefix: string;
  readonly replicas: number;
  readonly codec: Codec | undefined;
  readonly host: Host;
  readonly chores: Chores;
  /** What groups agreed on, spent attempts, and the payloads of dead letters. */
  readonly records: Shelf;
  /** The topics that have been used, and not forgotten. */
  readonly topics: Set<UsedTopic>;
  /** How many drains are under way, during which feeds stop at the ends that are known. */
  aiming: number;
}

export function wakeAll({ topics }: Shared): void {
  for (const { partitions } of topics) for (const partition of partitions) partition.wake();
}
