// What a run prints, and what it keeps of a failure.

const SHOWN_OF_A_KIND = 3;

/** Returns lines such as "3 × text". */
function tally(texts) {
  return [...Map.groupBy(texts, (text) => text)].map(([text, { length }]) => `${length} × ${text}`);
}

export function printRun(heading, { topic, faults }, verdict) {
  const { violations, accepted, repeats, figures, later, rejections, errors } = verdict;
  const parts = [
    heading,
    `${topic.partitions} partitions of ${topic.capacity}`,
    `${accepted} accepted`,
    `${rejections.length} rejected`,
    `repeats ${Object.entries(repeats).map(([role, count]) => `${role} ${count}`).join(", ")}`,
    ...figures,
    Object.entries(later.counts).map(([name, count]) => `${count} ${name}`).join(", "),
    `due up to ${(later.longestDelay / 1000).toFixed(1)} s late`,
    `${errors.length} errors`,
    tally(faults.map(({ kind }) => kind).sort()).join(", ") || "no faults",
    violations.length === 0 ? "ok" : `FAILED, ${violations.length} violations`,
  ];
  console.log(parts.join(" | "));
  // One cause can make thousands of violations of one kind, which must not hide the others.
  for (const same of Map.groupBy(violations, (text) => text.split(":")[0]).values()) {
    for (const text of same.slice(0, SHOWN_OF_A_KIND)) console.log(`  ${text}`);
    if (same.length > SHOWN_OF_A_KIND) console.log(`  and ${same.length - SHOWN_OF_A_KIND} more`);
  }
}

export function printTotals(verdicts) {
  const failed = verdicts.filter(({ violations }) => violations.length > 0).length;
  for (const name of ["rejections", "errors"]) {
    const lines = tally(verdicts.flatMap((verdict) => verdict[name]));
    if (lines.length > 0) console.log([`All ${name}:`, ...lines].join("\n  "));
  }
  console.log(`${verdicts.length} runs, ${failed} failed`);
}

/** Returns the folder. */
export function keepLogs(seed, { records, faults, stderr, servers = [] }, { violations }) {
  const folder = Deno.makeTempDirSync({ prefix: `sluice-faults-${seed}-` });
  const write = (name, text) => Deno.writeTextFileSync(`${folder}/${name}`, text);
  const jsonLines = (items) => items.map((item) => `${JSON.stringify(item)}\n`).join("");
  // The servers log the time of day, and the clients milliseconds.
  const timeOfDay = (time) => new Date(time).toTimeString().slice(0, 8);
  write("violations.txt", violations.join("\n"));
  write("faults.jsonl", jsonLines(faults.map((one) => ({ at: timeOfDay(one.start), ...one }))));
  for (const [client, own] of Map.groupBy(records, ({ client }) => client ?? "run")) {
    write(`${client}.jsonl`, jsonLines(own));
  }
  for (const [client, text] of Object.entries(stderr)) if (text) write(`${client}.stderr`, text);
  servers.forEach((log, index) => write(`n${index}.log`, log));
  return folder;
}
