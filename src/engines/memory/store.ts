import { changesOf, DEFAULT_CONFIG } from "../../storage/config.ts";
import type { Host, Store } from "../../storage/engine.ts";
import { MemoryLetters } from "./letters.ts";
import { MemoryTopic } from "./topic.ts";

/** The default engine. It never awaits and never serializes. */
export function openMemory(host: Host): Store {
  const total = { scheduled: 0 };
  return {
    durable: false,
    letters: new MemoryLetters(),
    topic: (name, stated) =>
      new MemoryTopic(name, { ...DEFAULT_CONFIG, ...changesOf(stated) }, host, total),
    renew: (entry) => entry,
    // Topics and groups exist only while the broker has them open.
    topicNames: () => [],
    agingTopics: () => [],
    groups: () => [],
    saveGroup(): void {},
    deleteGroup(): void {},
    close(): void {},
  };
}
