import { unlessAborted } from "../../base/abort.ts";
import { cannot } from "../../base/check.ts";
import type { Cancel } from "../../base/queue.ts";
import type { Store } from "../../storage/engine.ts";
import type { GroupSpec } from "../../storage/follower.ts";
import type { Stated } from "../../storage/topic.ts";
import { settingsOf } from "./format.ts";
import { deleteGroup } from "./groups.ts";
import { NatsLetters } from "./letters.ts";
import { type Shared, wakeAll } from "./shared.ts";
import { listStreams } from "./streams.ts";
import { NatsTopic } from "./topic.ts";

/** How long past its deadline closing may take to hand back what this broker holds. */
const GRACE_MS = 1000;

export class NatsStore implements Store {
  readonly durable = true;
  readonly letters: NatsLetters;
  readonly #shared: Shared;
  #names: string[] = [];

  constructor(shared: Shared) {
    this.#shared = shared;
    this.letters = new NatsLetters(shared);
  }

  topic(name: string, stated: Stated): NatsTopic {
    return new NatsTopic(this.#shared, name, stated);
  }

  topicNames(): string[] {
    return this.#names;
  }

  async refresh(): Promise<void> {
    const { api, prefix } = this.#shared;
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

  deleteGroup(name: string): Promise<void> {
    const { chores, topics } = this.#shared;
    return chores.inOrder(`group ${name}`, async (earlier) => {
      await earlier;
      await deleteGroup(this.#shared, name);
      for (const topic of topics) {
        for (const partition of topic.partitions) topic.released(partition);
      }
    });
  }

  aim(): Cancel & { done: Promise<void> } {
    const shared = this.#shared;
    const wake = () => wakeAll(shared);
    const followed = [...shared.topics].filter(({ followers }) => followers.size > 0);
    shared.aiming++;
    const done = Promise.all(followed.map((topic) => topic.ends(false))).then(wake);
    done.catch(() => {}); // The drain may have been aborted.
    return { done, cancel: () => (shared.aiming--, wake()) };
  }

  async close(deadline?: AbortSignal): Promise<void> {
    const { api, chores, topics } = this.#shared;
    for (const topic of [...topics]) topic.forget();
    const idle = chores.idle();
    await unlessAborted(idle, deadline).catch(() => {});
    await api.sleep(GRACE_MS, idle);
    chores.close();
    api.close();
  }
}
