// The faults of a run on a shared file. They come one after another, but do not wait for a client to
// be back, so several are starting or leaving at most times. They are dealt from a shuffled deck, so
// that a short run has every kind.

import { seeded } from "../../support/data.ts";
import { realDelay } from "../../support/waiting.ts";
import { interruption, waitFor } from "../waiting.ts";
import { freezeWriter, staysLocked } from "./freezes.ts";
import { GROUPS } from "./lives.ts";
import { TAKEOVER_MS } from "./takeovers.ts";

/** Starts are dear, and too many at once would measure the machine and not the broker. */
const MAX_AWAY = 3;

/** Applies faults for `seconds`, or until it has made that many `kills`. */
export async function applyFaults({ seed, seconds, kills, slots, file, timeline }) {
  const random = seeded(seed);
  const deadline = Date.now() + seconds * 1000;
  let killed = 0;

  const downtime = () => random.below(300);
  const up = () => slots.filter(({ state }) => state === "up");
  const pickUp = (suits = (_slot) => true) =>
    waitFor("a client to be up", () => random.pick(up().filter(suits)), 10);

  /** `effect` is what the ledger goes by: "down", "left" or "frozen". */
  function record(kind, { name }, effect, start = Date.now()) {
    timeline.push({ kind, target: name, effect, start, end: Date.now() });
    if (effect === "down") killed++;
  }

  function kill(slot, pause = downtime()) {
    record(slot.inThread ? "terminate" : "kill", slot, "down");
    return slot.kill(pause);
  }

  /** Kills a process with all the clients in it. */
  async function killProcess(process, kind) {
    record(kind, process, "down");
    const own = slots.filter((slot) => slot.process === process);
    if (!own[0].inThread) return await own[0].kill(downtime());
    const revivals = own.map((slot) => slot.loseHost(downtime()));
    await process.kill();
    process.start();
    for (const revive of revivals) revive();
  }

  async function hostKill() {
    const { process } = await pickUp(({ inThread }) => inThread);
    await killProcess(process, "host kill");
  }

  /** A broker that joins clears the dead away. Here none does, so the others have to notice. */
  async function quietKill() {
    await waitFor("all clients to be up", () => up().length === slots.length, 10);
    await kill(await pickUp(({ role }) => GROUPS.includes(role)), TAKEOVER_MS + 200);
    await realDelay(TAKEOVER_MS + 200);
  }

  /** Resolves with a client that is about to open the file. */
  async function restart() {
    const slot = await pickUp();
    await kill(slot, 0);
    const isOpening = () => ["starting", "up"].includes(slot.state) && slot.hasLogged("opening");
    await waitFor(`${slot.name} to open the file`, isOpening, 1);
    await realDelay(random.below(20));
    return slot;
  }

  async function killWhileJoining() {
    const slot = await restart();
    if (killed !== kills) await kill(slot);
  }

  async function leave() {
    const slot = await pickUp();
    record("leave", slot, "left");
    await slot.leave(downtime());
    return slot;
  }

  async function killWhileLeaving() {
    const slot = await leave();
    await realDelay(random.below(15));
    if (slot.state === "leaving") await kill(slot);
  }

  /** `stop` resolves with the process that it has stopped. That is then thawed, or killed. */
  async function freeze(stop, fate) {
    const start = Date.now();
    const process = await stop();
    const length = random.chance(0.15) ? 1500 + random.below(1000) : 200 + random.below(400);
    const end = Date.now() + length;
    // The signal takes a moment to arrive.
    await realDelay(10);
    const writing = await staysLocked(file, length);
    await realDelay(Math.max(0, end - Date.now()));
    if (fate === "kill") await killProcess(process, writing ? "writer kill" : "kill");
    else process.thaw();
    record(writing ? "writer stop" : "stop", process, "frozen", start);
  }

  async function stopOne(chosen) {
    const { process } = await chosen;
    process.freeze();
    return process;
  }

  const stopWriter = () => freezeWriter(file, () => random.pick(up()).process);

  const deck = [
    [6, async () => kill(await pickUp(({ inThread }) => !inThread))],
    [6, async () => kill(await pickUp(({ inThread }) => inThread))],
    [1, hostKill],
    [1, quietKill],
    [1, killWhileJoining],
    [1, killWhileLeaving],
    [3, leave],
    [1, () => freeze(() => stopOne(random.chance(0.5) ? pickUp() : restart()), "thaw")],
    [1, () => freeze(stopWriter, "thaw")],
    [1, () => freeze(stopWriter, "kill")],
  ].flatMap(([count, fault]) => Array(count).fill(fault));

  // Picks depend on who is up, so the deck has a generator of its own.
  const dealer = seeded(seed + 1);
  const hand = [];
  // On a busy machine the first deck may outlast the time, and is played out all the same.
  const isOver = (dealt) =>
    kills ? killed >= kills : Date.now() >= deadline && dealt >= deck.length;
  for (let dealt = 0; !isOver(dealt); dealt++) {
    interruption.signal.throwIfAborted();
    if (hand.length === 0) hand.push(...deck);
    await realDelay(20 + dealer.below(150));
    await waitFor("clients to be back", () => slots.length - up().length < MAX_AWAY, 10);
    await hand.splice(dealer.below(hand.length), 1)[0]();
  }
}
