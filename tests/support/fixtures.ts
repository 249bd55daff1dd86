// For the stores that releases have written, and the scripts that made them.

import { spawnSync } from "node:child_process";
import { ROOT } from "./process.ts";

function tar(...args) {
  const { status, stderr, error } = spawnSync("tar", args, { cwd: ROOT });
  if (status !== 0) throw new Error(`tar ${args.join(" ")} failed: ${error ?? stderr}`);
}

/** Leaves out who owns the files. `archive` is relative to the project's folder. */
export function pack(archive, dir, names) {
  tar("-czf", archive, "--owner=0", "--group=0", "--numeric-owner", "-C", dir, ...names);
}

export const unpack = (archive, dir) => tar("-xzf", archive, "-C", dir);

export const receiptOf = ({ id, topic, partition, offset, timestamp }) => (
  { id, topic, partition, offset, timestamp }
);

export const readAll = (broker, topics, options) =>
  Array.fromAsync(broker.subscribe(topics, { ...options, until: "end" }));
