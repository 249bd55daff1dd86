import type { Eventually } from "../storage/host.ts";
import type { Tap } from "./tap.ts";

/** Progress through something that is settled in order. */
interface Track {
  readonly tap: { readonly closed: boolean };
  /** Everything before this is settled. */
  readonly position: number;
  /** How far there is to go. It falls if a waiting publish is withdrawn. */
  readonly due: number;
}

/** How far a group had to go at some moment. */
export class Mark {
  readonly #goals = new Map<Track, number>();
  /** Positions only rise, so a goal that is met is never looked at again. */
  readonly #unmet: Track[] = [];

  /** Marks what is accepted by now, or what is `due` once waiting publishes are. */
  static at(taps: readonly Tap[], aim: "end" | "due", ends?: Map<Tap, readonly number[]>): Mark {
    const mark = new Mark();
    for (const tap of taps) {
      for (const cursor of tap.cursors) {
        mark.#add(cursor, ends?.get(tap)?.[cursor.feed.partition] ?? cursor.feed[aim]);
      }
      if (tap.redrives) mark.#add(tap.redrives, tap.redrives.due);
    }
    return mark;
  }

  /** Marks all that was published before this call, asking the engine if need be. */
  static now(taps: readonly Tap[], patient: boolean): Eventually<Mark> {
    if (!taps[0]?.topic.ends) return Mark.at(taps, "due");
    const asked = taps.map(async (tap) => [tap, await tap.topic.ends!(patient)] as const);
    return Promise.all(asked).then((ends) => Mark.at(taps, "due", new Map(ends)));
  }

  #add(track: Track, goal: number): void {
    this.#goals.set(track, goal);
    this.#unmet.push(track);
  }

  /** A partition that came into use after the mark has nothing before it. */
  goalOf(track: Track): number {
    return this.#goals.get(track) ?? 0;
  }

  get reached(): boolean {
    for (let track; (track = this.#unmet.at(-1)); this.#unmet.pop()) {
      if (!track.tap.closed && track.position < Math.min(this.goalOf(track), track.due)) {
        return false;
      }
    }
    return true;
  }
}
