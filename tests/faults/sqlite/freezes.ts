// Stops processes with SIGSTOP, and finds out whether they were stopped with the write lock.

import { realDelay } from "../../support/waiting.ts";

/** A writer that is running lets go of the lock, or commits, well within this time. */
const SURE_MS = 150;
const AIM_MS = 3000;

/** Resolves with whether every probe for `ms` finds the lock taken, with no commit in between. */
export async function staysLocked(file, ms) {
  const version = file.version();
  for (const end = Date.now() + ms; Date.now() < end; await realDelay(1)) {
    if (!file.isLocked() || file.version() !== version) return false;
  }
  return true;
}

/**
 * Stops one process after another for an instant, until one is caught with the lock. Resolves with
 * that one, or else the last, and leaves it stopped.
 */
export async function freezeWriter(file, pickProcess) {
  for (const end = Date.now() + AIM_MS;;) {
    const process = pickProcess();
    while (!file.isLocked() && Date.now() < end) await realDelay(1);
    process.freeze();
    if (await staysLocked(file, SURE_MS) || Date.now() >= end) return process;
    process.thaw();
  }
}
