import type { Cancel } from "../../base/queue.ts";
import type { Host } from "../../storage/engine.ts";
import type { Codec } from "../codec/codec.ts";
import { type Api, isBefore } from "./api.ts";
import { KeyValue } from "./key_value.ts";
import type { Link } from "./link.ts";
import type { Membership } from "./membership.ts";
import { ScheduleCalls } from "./schedule/calls.ts";
import { ScheduledMessages } from "./schedule/messages.ts";
import { DueNotices } from "./schedule/notices.ts";
import { Scheduler } from "./scheduler.ts";
import type { NatsTopic } from "./topic.ts";

const OLDEST_SAFE_CLUSTER = "2.10.27";

/** What all parts of one broker's engine use. */
export class NatsContext {
  readonly api: Api;
  readonly link: Link;
  readonly host: Host;
  readonly prefix: string;
  readonly replicas: number;
  readonly codec: Codec | undefined;
  readonly scheduler: Scheduler;
  /** The topics of each group, spent attempts, and the payloads of dead letters. */
  readonly records: KeyValue;
  readonly scheduled: ScheduledMessages;
  readonly scheduleCalls: ScheduleCalls = new ScheduleCalls(this);
  readonly notices: DueNotices;
  /** The groups that this broker has cursors of, by name. */
  readonly memberships: Map<string, Membership> = new Map();
  readonly #topics = new Set<NatsTopic>();
  /** How many drains have the ends frozen. */
  #freezes = 0;
  #warned = false;

  constructor(api: Api, host: Host, prefix: string, replicas: number, codec: Codec | undefined) {
    this.api = api;
    this.link = api.link;
    this.host = host;
    this.prefix = prefix;
    this.replicas = replicas;
    this.codec = codec;
    this.scheduler = new Scheduler(api.link, host);
    this.records = new KeyValue(api, prefix, "records", replicas);
    this.scheduled = new ScheduledMessages(api, prefix, replicas);
    this.notices = new DueNotices(this);
  }

  /** A replicated stream has been opened, on a server of this version. */
  checkCluster(version: string | undefined): void {
    if (this.#warned || version === undefined || !isBefore(version, OLDEST_SAFE_CLUSTER)) return;
    this.#warned = true;
    this.host.report(
      new Error(
        `A NATS ${version} cluster can lose messages when its nodes restart. ` +
          `Use ${OLDEST_SAFE_CLUSTER} or later`,
      ),
    );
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
