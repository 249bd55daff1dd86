// A broker that schedules a message tells all others its topic and due time. That can be missed, so
// they also look at the timers for themselves, after reconnecting and twice a minute.

import type { Cancel } from "../../../base/queue.ts";
import { realNow, startBackgroundTimer } from "../../clock/clock.ts";
import { mapFew } from "../consumers.ts";
import type { NatsContext } from "../context.ts";
import { Denied } from "../errors.ts";
import type { NatsSchedule } from "./schedule.ts";

/** How often it asks whether anything has been scheduled under the prefix, until something has. */
const POLL_MS = 1000;
const RESCAN_MS = 30_000;

export class DueNotices {
  readonly #context: NatsContext;
  readonly #subject: string;
  /** The schedules that are taken up, by their topics' tokens. */
  readonly #watched = new Map<string, NatsSchedule>();
  #listening: Promise<boolean> | undefined;
  #timer: Cancel | undefined;
  /** When all schedules were last scanned, and the client's session then. */
  #scannedAt = 0;
  #session: string | undefined;

  constructor(context: NatsContext) {
    this.#context = context;
    this.#subject = `${context.prefix}.due`;
  }

  announce(token: string, at: number): void {
    this.#watched.get(token)?.notice(at);
    this.#context.link.publish(this.#subject, `${token} ${at}`);
  }

  watch(token: string, schedule: NatsSchedule): void {
    this.#watched.set(token, schedule);
    this.#timer ??= startBackgroundTimer(POLL_MS, () => this.#poll());
  }

  unwatch(token: string, schedule: NatsSchedule): void {
    if (this.#watched.get(token) === schedule) this.#watched.delete(token);
    if (this.#watched.size > 0) return;
    this.#timer?.cancel();
    this.#timer = undefined;
  }

  /**
   * Resolves with whether anything has ever been scheduled. Only then does it subscribe, so that a
   * program without schedules needs no permission for that.
   */
  listen(): Promise<boolean> {
    if (this.#listening) return this.#listening;
    const listening = this.#listening = this.#subscribe();
    const askAgain = () => this.#listening = undefined;
    listening.then((listens) => listens || askAgain(), askAgain);
    return listening;
  }

  async #subscribe(): Promise<boolean> {
    const { link, scheduled: { timers } } = this.#context;
    await timers.total();
    if (!timers.exists) return false;
    link.subscribe(this.#subject, ({ data }) => {
      const [token, at] = new TextDecoder().decode(data).split(" ");
      if (Number(at) >= 0) this.#watched.get(token!)?.notice(Number(at));
    });
    this.#scannedAt = realNow();
    this.#session = link.session;
    return true;
  }

  async #poll(): Promise<void> {
    const { link } = this.#context;
    if (link.closedError) return;
    const timer = this.#timer;
    let delay = POLL_MS;
    const failed = (error: unknown) => {
      if (error instanceof Denied) delay = RESCAN_MS; // The server logs each such request.
      return false;
    };
    if (await this.listen().catch(failed)) {
      const all = link.session !== this.#session || realNow() - this.#scannedAt > RESCAN_MS;
      if (all) this.#scannedAt = realNow();
      this.#session = link.session;
      const schedules = [...this.#watched.values()].filter(({ needsRescan }) => all || needsRescan);
      await mapFew(schedules, (schedule) => schedule.rescan());
    }
    if (this.#timer === timer) this.#timer = startBackgroundTimer(delay, () => this.#poll());
  }
}
