import { cannot } from "../../base/check.ts";
import type { Cancel } from "../../base/queue.ts";
import { select } from "../../channel/select.ts";
import type { StatedConfig } from "../../storage/config.ts";
import type { GroupSpec, SharedStorage, Store } from "../../storage/engine.ts";
import type { Letter } from "../../storage/entry.ts";
import type { NatsContext } from "./context.ts";
import { settingsOf } from "./format.ts";
import { deleteGroup } from "./groups.ts";
import { listStreams } from "./jetstream.ts";
import { NatsLetters } from "./letters.ts";
import { NatsTopic } from "./topic.ts";

/** How long past its deadline closing may take to hand back what this broker holds. */
const GRACE_MS = 1000;

export class NatsStore implements Store, SharedStorage {
  readonly shared: SharedStorage = this;
  readonly durable = true;
  readonly letters: NatsLetters;
  readonly #context: NatsContext;
  #names: string[] = [];

  constructor(context: NatsContext) {
    this.#context = context;
    this.letters = new NatsLetters(context);
  }

  topic(name: string, stated: StatedConfig): NatsTopic {
    return new NatsTopic(this.#context, name, stated);
  }

  topicNames(): string[] {
    return this.#names;
  }

  async refresh(): Promise<void> {
    const { api, prefix } = this.#context;
    const streams = await listStreams(api, `${prefix}.topic.>`);
    this.#names = streams.filter(({ config }) => config.name.startsWith(`${prefix}_topic_`))
      .map(({ config }) => settingsOf<{ topic: string }>(config).topic);
  }

  admit({ topics, order, name }: GroupSpec, grouped: boolean): void {
    if ("match" in topics) {
      const reason = "the NATS engine has no { match }. List the topics";
      throw new TypeError(`${cannot("subscribe to", topics.match)}: ${reason}`);
    }
    if (grouped && order === "key") {
      const reason = 'on NATS a group cannot have order: "key". Give the topic more partitions';
      throw new TypeError(`${cannot("join", name)}: ${reason}`);
    }
    this.letters.serve();
  }

  // Neither has anything to do: the server holds a group's messages, and subscribing records it.
  groups(): GroupSpec[] {
    return [];
  }

  saveGroup(): void {}

  ends(topic: NatsTopic, due: boolean): Promise<number[]> {
    return topic.ends(due);
  }

  forward(letter: Letter): Promise<boolean> {
    return this.letters.forward(letter);
  }

  deleteGroup(name: string): Promise<void> {
    const { scheduler, topics } = this.#context;
    return scheduler.inOrder(`group ${name}`, async (earlier) => {
      await earlier;
      await deleteGroup(this.#context, name);
      for (const topic of topics) {
        for (const partition of topic.partitions) topic.released(partition);
      }
    });
  }

  freezeEnds(): Cancel & { known: Promise<void> } {
    const context = this.#context;
    const subscribed = [...context.topics].filter(({ subscribers }) => subscribers.size > 0);
    const { cancel } = context.freezeEnds();
    const ends = Promise.all(subscribed.map((topic) => topic.ends(false)));
    const known = ends.then(() => context.wakeCursors());
    known.catch(() => {}); // If the drain is aborted, no one awaits it.
    return { known, cancel };
  }

  async close(deadline?: AbortSignal): Promise<void> {
    const { api, scheduler, topics } = this.#context;
    for (const topic of [...topics]) topic.forget();
    const idle = scheduler.idle();
    await select({ idle, deadline }, { priority: true });
    await api.sleep(GRACE_MS, idle);
    scheduler.close();
    api.close();
  }
}
