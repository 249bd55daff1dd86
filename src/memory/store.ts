import type { Store } from "../engine/engine.ts";
import type { Host } from "../engine/host.ts";
import { changesOf, DEFAULT_CONFIG } from "../engine/topic.ts";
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
