import type { Store } from "../../storage/engine.ts";
import type { Host } from "../../storage/host.ts";
import { changesOf, DEFAULT_CONFIG } from "../../storage/topic.ts";
import { MemoryLetters } from "./letters.ts";
import { MemoryTopic } from "./topic.ts";

/** The default engine. It never awaits and never serializes. */
export function openMemory(host: Host): Store {
  return {
    durable: false,
    letters: new MemoryLetters(),
    topic: (name, stated) =>
      new MemoryTopic(name, { ...DEFAULT_CONFIG, ...changesOf(stated) }, host),
  };
}
