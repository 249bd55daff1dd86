import type { Cancel } from "../../base/queue.ts";
import type { Host } from "../../storage/engine.ts";
import type { Codec } from "../codec/codec.ts";
import type { Api } from "./api.ts";
import { KeyValue } from "./key_value.ts";
import { Scheduler } from "./scheduler.ts";
import { SerialQueue } from "./serial_queue.ts";
import type { NatsTopic } from "./topic.ts";

/** What all parts of one broker's engine use. */
export class NatsContext {
  readonly api: Api;
  readonly host: Host;
  readonly prefix: string;
  readonly replicas: number;
  readonly codec: Codec | undefined;
  readonly scheduler: Scheduler;
  /** The topics of each group, spent attempts, and the payloads of dead letters. */
  readonly records: KeyValue;
  /** Where messages that may have killed a member wait for their solo run. */
  readonly suspects: SerialQueue = new SerialQueue();
  readonly #topics = new Set<NatsTopic>();
  /** How many drains have the ends frozen. */
  #freezes = 0;

  constructor(api: Api, host: Host, prefix: string, replicas: number, codec: Codec | undefined) {
    this.api = api;
    this.host = host;
    this.prefix = prefix;
    this.replicas = replicas;
    this.codec = codec;
    this.scheduler = new Scheduler(api, host);
    this.records = new KeyValue(api, prefix, "records", replicas);
  }

  /** The topics that have been used, and not forgotten. */
  get topics(): ReadonlySet<NatsTopic> {
    return this.#topics;
  }

  addTopic(topic: NatsTopic): void {
    this.#topics.add(topic);
  }

  removeTopic(topic: NatsTopic): void {
    this.#topics.delete(topic);
  }

  /** Whether a drain is under way, so that cursors stop at the known end of their partition. */
  get endsFrozen(): boolean {
    return this.#freezes > 0;
  }

  freezeEnds(): Cancel {
    this.#freezes++;
    return {
      cancel: () => {
        this.#freezes--;
        this.wakeCursors();
      },
    };
  }

  wakeCursors(): void {
    for (const topic of this.#topics) {
      for (const partition of topic.partitions) partition.wake();
    }
  }
}
