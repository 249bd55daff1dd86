// Three passes, as in Go: poll the cases, wait on all of them, withdraw the losers.
// The winner withdraws the rest synchronously, which is why exactly one takes effect.

import { throwIfAborted } from "../base/abort.ts";
import { BOOLEAN, checkOptions, isObject, type Rules, SIGNAL } from "../base/check.ts";
import { refuseOtherVersion } from "../base/copies.ts";
import { paced, paceHandOver, RESOLVED } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { CASE, type Case, DONE, PENDING, type Selectable, type Waiter, waitOn } from "./case.ts";
import { type PromiseCase, promiseCase, signalCase } from "./cases.ts";

/**
 * One case of a select: a channel or subscription to receive from, a `sendCase`, an
 * `after`, a promise or a signal. `null` and `undefined` disable the case.
 */
export type SelectCase =
  | Selectable<unknown>
  | PromiseLike<unknown>
  | AbortSignal
  | null
  | undefined;

/** What the case `C` under `Key` yields when it is chosen. */
export type CaseResult<Key, C> = C extends Selectable<infer T> & AsyncIterable<unknown>
  ? { key: Key; value: T; done: false } | { key: Key; value: undefined; done: true }
  : C extends Selectable<infer T> | PromiseLike<infer T> ? { key: Key; value: T; done: false }
  : C extends AbortSignal ? { key: Key; value: unknown; done: false }
  : never;

/** The chosen case, as a union that narrows on `key`. `done` means closed and drained. */
export type SelectResult<Cases> = {
  [Key in keyof Cases & (string | number)]: CaseResult<`${Key}`, Cases[Key]>;
}[keyof Cases & (string | number)];

/** Options of {@linkcode select} and {@linkcode trySelect}. */
export interface SelectOptions {
  /** Choose the first ready case in the object's key order, rather than at random. */
  priority?: boolean | undefined;
  /** Aborting rejects the select with the signal's reason, and no case takes effect. */
  signal?: AbortSignal | undefined;
}

interface Picked {
  key: string;
  value: unknown;
  done: boolean;
}

const OPTIONS: Rules = { priority: BOOLEAN, signal: SIGNAL };

/**
 * Waits until one case is ready, and lets that one alone take effect. Rejects if the
 * chosen case is a rejected promise, a send on a closed channel, or a channel that was
 * closed with a reason.
 *
 * On entry it acknowledges what each listed `ack: "auto"` subscription has in hand.
 *
 * @example
 * ```ts
 * import { after, Channel, select } from "@sluice/broker/channel";
 *
 * const jobs = new Channel<string>({ capacity: 1 });
 * await jobs.send("resize");
 *
 * const picked = await select({ job: jobs, idle: after(1000) });
 * if (picked.key === "job" && !picked.done) console.log(picked.value.toUpperCase());
 * ```
 */
export function select<Cases extends { [Key in keyof Cases]: SelectCase }>(
  cases: Cases,
  options?: SelectOptions,
): Promise<SelectResult<Cases>> {
  let outcome: Promise<Picked>;
  try {
    const selection = new Selection(options);
    selection.begin(cases, true);
    outcome = selection.unsure() ? RESOLVED.then(() => selection.resume()) : selection.choose();
  } catch (error) {
    outcome = Promise.reject(error);
  }
  return paced(outcome as Promise<SelectResult<Cases>>, paceHandOver());
}

/**
 * Like {@linkcode select}, but returns `undefined` rather than wait: Go's `default`.
 * It refuses promises, whose state cannot be read synchronously.
 *
 * @example
 * ```ts
 * import { Channel, trySelect } from "@sluice/broker/channel";
 *
 * const log = new Channel<string>();
 * if (!trySelect({ sent: log.sendCase("hello") })) console.log("nobody is listening");
 * ```
 */
export function trySelect<
  Cases extends { [Key in keyof Cases]: Exclude<SelectCase, PromiseLike<unknown>> },
>(cases: Cases, options?: SelectOptions): SelectResult<Cases> | undefined {
  const selection = new Selection(options);
  selection.begin(cases, false);
  return selection.poll() as SelectResult<Cases> | undefined;
}

class Selection {
  #keys!: string[];
  /** By the index of their key, `undefined` where disabled. */
  #cases!: (Case<unknown> | undefined)[];
  readonly #priority: boolean;
  readonly #signal: AbortSignal | undefined;
  #freshPromises = 0;
  #entering = false;

  constructor(options: SelectOptions | undefined) {
    if (options !== undefined) checkOptions(options, OPTIONS, "select");
    this.#priority = options?.priority === true;
    this.#signal = options?.signal;
  }

  /** Checks and enters the cases. The constructor would not be inlined if it did this. */
  begin(cases: unknown, mayWait: boolean): void {
    if (!isObject(cases)) {
      throw new TypeError(`Cannot select: cases must be an object, got ${show(cases)}`);
    }
    this.#keys = Object.keys(cases);
    const sources = this.#cases = new Array(this.#keys.length);
    let index = 0;
    let enabled = false;
    // Only for-in reads an object's values without looking each key up.
    for (const key in cases) {
      if (index === sources.length) break; // Inherited keys come last.
      const given = cases[key] as Selectable<unknown> | undefined;
      const source = given?.[CASE] ?? this.#adapt(given, index, mayWait);
      sources[index++] = source;
      if (source === undefined) continue;
      enabled = true;
      if (source.enter !== undefined) this.#entering = true;
    }
    if (!enabled) throw new TypeError("Cannot select: no case is enabled");
    this.#enter();
  }

  #adapt(source: unknown, index: number, mayWait: boolean): Case<unknown> | undefined {
    if (source === null || source === undefined) return undefined;
    if (source instanceof AbortSignal) return signalCase(source);
    if (mayWait && typeof (source as PromiseLike<unknown>).then === "function") {
      const adapted: PromiseCase = promiseCase(source as PromiseLike<unknown>);
      if (adapted.fresh) this.#freshPromises++;
      adapted.fresh = false;
      return adapted;
    }
    refuseOtherVersion(source, CASE, "select");
    throw new TypeError(
      `Cannot select: case ${show(this.#keys[index])} must be a channel, a subscription without ` +
        `a handler, a sendCase(), an after()${mayWait ? ", a promise" : ""} or a signal, ` +
        `got ${show(source)}`,
    );
  }

  #enter(): void {
    throwIfAborted(this.#signal);
    if (!this.#entering) return;
    for (const source of this.#cases) source?.check?.();
    for (const source of this.#cases) source?.enter?.();
  }

  /** Whether a promise that may already be settled would have a rival to be weighed against. */
  unsure(): boolean {
    return this.#freshPromises > 1 ||
      this.#freshPromises === 1 && this.#cases.some((source) => source?.ready());
  }

  resume(): Promise<Picked> {
    this.#enter();
    return this.choose();
  }

  choose(): Promise<Picked> {
    const picked = this.poll();
    if (picked === undefined) return waitOn(this, this.#signal);
    // Of a fresh literal V8 knows that it has no `then`, and does not look for one.
    return Promise.resolve({ key: picked.key, value: picked.value, done: picked.done });
  }

  poll(): Picked | undefined {
    const cases = this.#cases;
    // A guess that hits a ready case is as uniform as a draw among them, and spares the scan.
    const guess = this.#draw(cases.length);
    const lucky = cases[guess]?.ready() ? this.#try(guess) : undefined;
    if (lucky !== undefined) return lucky;
    const ready: number[] = [];
    for (let i = 0; i < cases.length; i++) if (cases[i]?.ready()) ready.push(i);
    while (ready.length > 0) {
      const choice = this.#draw(ready.length);
      const picked = this.#try(ready[choice]!);
      if (picked) return picked;
      ready.splice(choice, 1);
    }
  }

  #draw(count: number): number {
    return this.#priority ? 0 : Math.floor(Math.random() * count);
  }

  #try(index: number): Picked | undefined {
    const value = this.#cases[index]!.poll();
    // Comparing an unknown value with a symbol is slow, and asking for its type is not.
    if (typeof value !== "symbol") return { key: this.#keys[index]!, value, done: false };
    if (value === PENDING) return undefined;
    const done = value === DONE;
    return { key: this.#keys[index]!, value: done ? undefined : value, done };
  }

  wait(waiter: Waiter<Picked>): Cancel {
    const cancel = (): void => waits.forEach((wait) => wait?.cancel());
    const waits = this.#cases.map((source, index) => {
      const pick = (value: unknown, done = false) => {
        cancel();
        waiter.resolve({ key: this.#keys[index]!, value, done });
      };
      return source?.wait({
        resolve: pick,
        end: () => pick(undefined, true),
        reject(error): void {
          cancel();
          waiter.reject(error);
        },
      });
    });
    return { cancel };
  }
}
