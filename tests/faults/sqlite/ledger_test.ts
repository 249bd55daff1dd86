import { assertEquals } from "@std/assert";
import { range } from "../../support/data.ts";
import {
  add,
  addFirst,
  alter,
  attempt,
  drop,
  laterRecords,
  published,
  tester,
} from "../sample_logs.ts";
import { isDrained, judge } from "./ledger.ts";
import { GROUPS } from "./lives.ts";

const ROLES = [...GROUPS, "lone"];

const by = (life) => ({ client: life, life });
const did = (life, type, time, fields = {}) => ({ time, ...by(life), type, ...fields });
const joined = (life, role, time = -1) => did(life, "ready", time, { role });
const killed = (life, time) => add(did(life, "killed", time));
const left = (life, time) => add(did(life, "closing", time), did(life, "closed", time + 1));
const census = (clients, fields = {}) => (
  {
    type: "census",
    clients,
    brokers: clients,
    sideFiles: clients,
    changes: 9,
    orphans: {},
    ...fields,
  }
);

/**
 * Message n is sent at second n, and each role's first life, which has the role's name, handles it
 * 100 ms later. Then "ordered" is killed, and "heir" takes over for message 4.
 */
function cleanLogs() {
  const records = [
    ...ROLES.map((role) => joined(role, role)),
    joined("heir", "ordered"),
    ...range(5).flatMap((n) => published(n, n * 1000)),
    ...range(4).flatMap((n) => ROLES.flatMap((role) => attempt(role, n, n * 1000 + 100))),
    did("ordered", "killed", 3900),
    ...ROLES.flatMap((role) => attempt(role, 4, 4100, role === "ordered" ? by("heir") : {})),
    did("leaver", "closed", 0),
    { client: "p", type: "finished" },
    { type: "drained" },
    ...laterRecords(),
    census(5),
    census(0),
  ];
  const faults = [
    { kind: "writer stop", effect: "frozen", start: 0, end: 10 },
    { kind: "kill", effect: "down", start: 3900, end: 3900 },
  ];
  return { records, faults, stderr: { p: "" } };
}

const test = tester("SQLite ledger", judge, cleanLogs);
const freeze = (start, end) => (logs) => logs.faults.push({ effect: "frozen", start, end });

test("a clean run passes", []);
for (const role of ROLES) {
  const failure = alter({ role, offset: 4, type: "handled" }, { type: "failed" });
  test(`${role} must succeed on all`, role === "ordered" ? ["lost", "idle"] : ["lost"], failure);
}
test("the checks of every engine apply", ["phantom"], drop({ type: "sent", payload: "m0" }));

// Order.

const slowFirst = alter({ role: "keyed", offset: 0, type: "handled" }, { time: 9000 });
test("a key succeeds in order", ["success order"], slowFirst);
test("another key need not", [], slowFirst, alter({ role: "keyed", offset: 0 }, { key: "other" }));
for (const role of ["ordered", "keyed"]) {
  const back = add(joined("next", role), attempt(role, 3, 9000, by("next")));
  const first = role === "ordered" ? "heir" : role;
  const kinds = role === "ordered" ? ["late attempt"] : ["repeat", "late attempt"];
  test(`${role} does not go back`, kinds, back);
  test(`${role} does not go back after a leave`, kinds, back, left(first, 8000));
  test(`${role} may go back after a kill`, [], back, killed(first, 8000));
}

// One broker at a time.

for (const role of ["keyed", "unordered"]) {
  const beside = (fields = {}) => [
    alter({ role, offset: 3, type: "handled" }, { time: 4200 }),
    alter({ role, offset: 4 }, { time: 4000, key: "other", ...by("next"), ...fields }),
  ];
  test(`${role} has a partition in one broker`, ["overlap"], ...beside());
  test(`${role} has it so under a freeze`, ["overlap"], ...beside(), freeze(3000, 4050));
  test(`${role} may have another elsewhere`, [], ...beside({ partition: 1 }));
  test(`${role} may have two in one broker`, [], ...beside(by(role)));
}
const cutShort = [
  drop({ life: "ordered", offset: 3, type: "handled" }),
  addFirst(attempt("ordered", 3, 4000, by("heir"))),
];
test("a kill ends what is in hand", [], ...cutShort);
test(
  "a later kill does not",
  ["overlap", "idle"],
  ...cutShort,
  alter({ type: "killed" }, { time: 4200 }),
);
test("nor one that a thread outlives", ["overlap"], ...cutShort, add(did("ordered", "any", 4050)));

// Repeats.

const again = add(joined("next", "unordered"), attempt("unordered", 4, 9000, by("next")));
test("a leave repeats nothing", ["repeat"], again, left("unordered", 8000));
test("a handover repeats nothing", ["repeat"], again);
test("a kill may", [], again, killed("unordered", 8000));
test("a later kill is no excuse", ["repeat"], again, killed("unordered", 9001));
test(
  "nor is a kill after the leave",
  ["repeat"],
  again,
  left("unordered", 7000),
  killed("unordered", 8000),
);
test("lone has no repeats", ["repeat"], add(attempt("lone", 4, 9000)));
test("another lone has its own", [], add(attempt("lone", 4, 9000, by("next"))));

// What a lone subscription is owed.

const without = (offset) => drop({ role: "lone", offset });
const readyAt = (time) => alter({ life: "lone", type: "ready" }, { time });
test("lone is not owed what came before it", [], without(0), readyAt(500));
test("it is owed what came after", ["lost"], without(0));
test("it skips nothing once it has begun", ["lost"], without(1), readyAt(2500));
test("a kill ends its debt", [], without(4), killed("lone", 4050));
test("a kill excuses no hole", ["lost"], without(2), killed("lone", 9000));
test("it drains as it leaves", ["lost"], without(4), left("lone", 4050));
test("but not what comes later", [], without(4), left("lone", 3500));

// Takeovers.

const takenAt = (time) => alter({ life: "heir", offset: 4 }, { time });
const slow = takenAt(5001);
test("a takeover takes a second at most", ["takeover"], slow);
test("it counts from when there is a message", [], takenAt(5000));
test("it needs a member", [], slow, alter({ life: "heir", type: "ready" }, { time: 4500 }));
test("a freeze excuses it", [], slow, freeze(4400, 4600));
test("but not what follows the freeze", ["takeover"], takenAt(5700), freeze(4400, 4600));
test("nor what came before", ["takeover"], takenAt(5700), freeze(5500, 5600));
test("the heir may be killed too", [], slow, add(joined("next", "ordered")), killed("next", 4500));
test("another group's kill is no excuse", ["takeover"], slow, killed("keyed", 4500));

// Errors and leftovers.

for (const type of ["error", "threw"]) {
  test(`a record of type ${type} fails the run`, ["error"], add({ type, message: "Why" }));
}
test(
  "so does a rejection",
  ["error"],
  add(published(9, 9000, { type: "rejected", message: "No" })),
);
test("so does a locked database", ["error"], (logs) => logs.stderr.p = "database is locked");

const LEFT = ["leftovers"];
for (const what of ["brokers", "sideFiles"]) {
  test(`${what} do not pile up`, LEFT, add(census(5, { [what]: 11 })));
  test(`${what} may await their removal`, [], add(census(5, { [what]: 6 })));
  test(`${what} are gone at the end`, LEFT, add(census(0, { [what]: 1 })));
}
test("changes do not pile up", LEFT, add(census(5, { changes: 5000 })));
test("rows go with their broker", LEFT, add(census(5, { orphans: { holds: 1 } })));
test("there is a last census", LEFT, drop({ clients: 0 }));

test("a run must freeze a writer", ["idle"], (logs) => logs.faults.shift());
test("a run must kill", ["idle"], (logs) => logs.faults.pop());
test("a run must have a clean leave", ["idle"], drop({ type: "closed" }));

Deno.test("SQLite ledger: reports the worst takeover", () => {
  assertEquals(judge(cleanLogs()).figures.at(-1), "takeover in 100 ms, at worst 100");
});

Deno.test("SQLite ledger: a run is drained once all that is owed is handled", () => {
  const drained = [() => {}, drop({ type: "finished" }), without(4)].map((change) => {
    const logs = cleanLogs();
    change(logs);
    return isDrained(logs);
  });
  assertEquals(drained, [true, false, false]);
});
