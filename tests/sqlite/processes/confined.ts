// Joins a group while another broker is alive, and takes over once that one has died.

import { open, say } from "./program.ts";

await using broker = open(Deno.args[0]);
const member = broker.subscribe("t", { group: "g" });
await broker.publish("t", "second");
say("joined");
say((await member.receive()).payload);
say((await member.receive()).payload);
