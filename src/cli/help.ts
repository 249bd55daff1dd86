export function helpOf(withPath: boolean): string[] {
  const start = withPath ? "deno run -RW jsr:@sluice/broker/cli <events.db> " : "";
  return `Usage: ${start}<command> [options]

Looking, which changes nothing:
  stats                 Topics, subscriptions and how far each is behind
  pending               Messages that wait for a retry, and why, or that a handler hangs on
  letters               Dead letters, and why
  tail <topic>          Messages as they come, as lines of JSON. It holds no publisher back
  backup <file>         A consistent copy of a live SQLite store. It overwrites no file

Changing:
  redrive               Sends dead letters back to their subscriptions, which have to be running
  remove                Discards dead letters
  pause <group>         Stops a group's deliveries, through restarts
  resume <group>        Lets it go on
  seek <group> <from>   Moves it, back or forward. If it has members, pause it first

Options:
  --topic <name>        Only this topic: for pending, letters, redrive, remove and seek
  --subscription <name> Only this subscription or group: for pending, letters, redrive and remove
  --id <id>             Only this message: for letters, redrive and remove
  --limit <count>       Only the oldest so many. A table shows 20 unless it is given
  --all                 For redrive and remove, which otherwise need one of the first three
  --from <from>         Where tail starts. By default, latest
  --json                All that stats, pending or letters has, in place of a table
  --help, -h            This text

<from> is earliest, latest, an offset, an age (90s, 15m, 1h, 2d), or an ISO time such as
2026-03-01T09:30Z. Seeking to latest drops the backlog.`.split("\n");
}
