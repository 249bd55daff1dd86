import { assertEquals } from "@std/assert";
import { range } from "../support/data.ts";
import { isDrained, judge } from "./ledger.ts";
import {
  add,
  addFirst,
  alter,
  arrived,
  attempt,
  called,
  drop,
  laterRecords,
  place,
  published,
  tester,
} from "./sample_logs.ts";

/** Message n is sent at second n, and each subscription handles it 100 ms later. */
function cleanLogs() {
  const records = range(4).flatMap((n) => [
    ...published(n, n * 1000),
    ...["ordered", "unordered", "lone"].flatMap((role) => attempt(role, n, n * 1000 + 100)),
  ]);
  records.push({ client: "p", type: "fresh" }, { client: "p", type: "finished" });
  records.push({ type: "drained" }, ...laterRecords());
  return { records, faults: [], servers: ["Server is ready"] };
}

const fault = (target, start, end, effect = "cut off") => (logs) =>
  logs.faults.push({ target, effect, start, end });

const test = tester("ledger", judge, cleanLogs);

test("a clean run passes", []);
for (const role of ["ordered", "unordered", "lone"]) {
  test(`${role} must succeed on all`, ["lost"], drop({ role, offset: 3, type: "handled" }));
}

const refused = { type: "rejected", message: "No" };
const unsure = { type: "rejected", message: "No. It may still have been stored" };
const firstReceipt = { type: "accepted", offset: 0 };
test("a refused message must not come", ["phantom"], alter(firstReceipt, refused));
test("a message must have been sent", ["phantom"], drop({ type: "sent", payload: "m0" }));
test("a message in doubt may come", [], alter(firstReceipt, unsure));
test("a message in doubt need not come", [], addFirst(published(9, 0, unsure)));
test(
  "a message in doubt comes to all or none",
  ["lost"],
  alter(firstReceipt, unsure),
  drop({ role: "lone", offset: 0 }),
);

test("a repeat keeps its id", ["id"], add(attempt("unordered", 0, 9000, { id: "other" })));
test("an id is the receipt's", ["id"], alter(firstReceipt, { id: "other" }));
test("an id is one message's", ["id"], alter({ id: "id1" }, { id: "id0" }));

test("a key keeps its order", ["publish order"], alter(firstReceipt, { offset: 9 }));
for (const role of ["ordered", "lone"]) {
  const late = alter({ role, offset: 0, type: "handled" }, { time: 9000 });
  test(`${role} succeeds in order`, ["success order"], late);
}
test("unordered need not", [], alter({ role: "unordered", offset: 0 }, { time: 9000 }));

const failedFirst = (role, fields = {}) => addFirst(attempt(role, 0, 50, fields, "failed"));
const second = alter({ role: "lone", offset: 0 }, { attempt: 2 });
test("lone has no repeats", ["repeat"], add(attempt("lone", 3, 9000)));
test("lone may retry", [], second, failedFirst("lone"));
test("lone counts its attempts", ["repeat"], failedFirst("lone"));

const other = { client: "other" };
const late = add(attempt("ordered", 0, 12_000, other));
const frozen = fault("other", 0, 12_000);
const LATE = ["late attempt"];
test("ordered does not go back", LATE, late);
test("a delivery that a fault held up may be late", [], late, frozen);
test("another's fault is no excuse", LATE, late, fault("lone", 0, 12_000));
test("a delay is no excuse", LATE, late, fault("other", 0, 12_000, "slow"));
test("a fault that is long over is no excuse", LATE, late, fault("other", 0, 5000));
test("a fault after the takeover is no excuse", LATE, late, fault("other", 5000, 12_000));
test("a retry is never excused", LATE, late, frozen, failedFirst("ordered", other));
test("a fault excuses one attempt", LATE, late, frozen, add(attempt("ordered", 1, 12_001, other)));

/** The lone subscription fails after message 3, misses 4, and is back for those from `back` on. */
const gap = (back, sentAt = 19_000) =>
  add(
    published(4, 5000),
    { time: 16_000, client: "lone", type: "missed" },
    { time: 17_000, client: "lone", type: "ready" },
    published(5, sentAt),
    published(6, 20_000),
    ...["ordered", "unordered"].flatMap((role) => range(3, 4).map((n) => attempt(role, n, 21_000))),
    ...back.map((n) => attempt("lone", n, 21_000)),
  );
const longCut = fault("lone", 4000, 15_000);
test("a long fault excuses a gap", [], gap([5, 6]), longCut);
test("a short fault does not", ["missed", "lost"], gap([5, 6]), fault("lone", 13_000, 15_000));
test("a gap ends when it is ready again", ["lost"], gap([6]), longCut);
test("a gap ends with the next delivery", ["lost"], gap([4, 6], 6000), longCut);
test(
  "a gap excuses nothing before",
  ["lost"],
  gap([5, 6]),
  longCut,
  drop({ role: "lone", offset: 1 }),
);

test("the backlog must drain", ["stuck"], drop({ type: "drained" }));
test("every publish must settle", ["stuck"], drop({ type: "finished" }));
test("a fresh publish must be accepted", ["stuck"], add(published(9, 9000, unsure)));
for (const type of ["dead-letter", "crashed", "ended", "broken"]) {
  test(`a record of type ${type} fails the run`, [type], add({ type, message: "Why" }));
}
for (const line of ["[ERR] Critical write error: full", "panic: nil pointer"]) {
  test(`a server must not log "${line}"`, ["server"], (logs) => logs.servers.push(line));
}

const outcome = (call) => ({ type: "resolved", call });
const arrival = (call) => ({ type: "arrived", call });
const threw = (call) => alter(outcome(call), { type: "threw", message: "No" });
/** Keeps the counts above 0, for a test that takes away the only call of its kind. */
const spare = add(
  called("schedule", "spare", 0, { id: "y", at: 5000 }),
  called("unschedule", "spare cancel", 1000, { id: "y" }, true),
  called("schedule", "spare old", 0, { id: "z", at: 5000 }),
  called("schedule", "spare new", 1000, { id: "z", at: 5000 }),
  arrived("spare new", 8),
);

test("a due message is published once", ["due twice"], add(arrived("plain", 9)));
test("a due message may be delivered again", [], add(arrived("plain", 0)));
test("a due message must come", ["never due"], drop(arrival("plain")));
test("a timestamp is not early", ["early"], alter(arrival("plain"), { timestamp: 4999 }));
test("a delivery is not early", ["early"], alter(arrival("plain"), { time: 4999 }));
test("a schedule call that threw may count", [], threw("plain"));
test("a schedule call that threw need not", [], threw("plain"), drop(arrival("plain")));
test("it does not count twice", ["due twice"], threw("plain"), add(arrived("plain", 9)));

const unwanted = add(arrived("unwanted", 9));
const tooLate = alter(outcome("cancel"), { result: false });
test("a cancelled message must not come", ["cancelled"], unwanted);
test("one that was not cancelled must", ["never due"], spare, tooLate);
test("a cancel that was cut short may count", [], spare, drop(outcome("cancel")));
test("a cancel that was cut short need not", [], spare, drop(outcome("cancel")), unwanted);

const old = add(arrived("old", 9));
test("a replaced message must not come", ["replaced"], old);
test("its replacement must", ["never due"], drop(arrival("new")));
test("a replacement that threw need not count", [], spare, old, threw("new"));
test("nor one that resolved late", [], spare, old, alter(outcome("new"), { time: 4900 }));
const slowFirst = alter(outcome("old"), { time: 1005 });
const byOther = alter({ call: "new" }, other);
const otherEmptied = add({ ...other, type: "emptied" });
test("nor one that raced another broker", [], spare, old, slowFirst, byOther, otherEmptied);
test("one broker's calls do not race", ["replaced"], old, slowFirst);
test("what is due is not replaced", ["never due"], spare, alter({ call: "new" }, { time: 5001 }));

const receipt = (fields) => alter(outcome("repeat"), { result: { ...place(2), ...fields } });
const scheduledKey = add(called("schedule once", "keyed", 0, { key: "k", at: 5000 }));
test("a key is published once", ["key twice"], add(arrived("repeat", 9)));
test("even after an error", ["key twice"], threw("first"), add(arrived("repeat", 9)));
test("even by the schedule", ["key twice"], scheduledKey, add(arrived("keyed", 9)));
test("a key's first call may have thrown", [], threw("first"));
test("an accepted key must come", ["key lost"], drop(arrival("first")));
test("a key that only threw need not", [], add({ type: "once", call: "other", key: "other" }));
for (const field of ["id", "partition", "offset", "timestamp"]) {
  test(`receipts agree on the ${field}`, ["receipts"], receipt({ duplicate: true, [field]: 9 }));
}
test("receipts agree with the message", ["receipts"], alter(arrival("first"), { id: "other" }));
test("a repeat is called a duplicate", ["receipts", "idle"], receipt({}));

test("the schedule must empty", ["stuck"], drop({ type: "emptied" }));
test("a run must cancel something", ["idle"], drop({ id: "b" }));

Deno.test("ledger: counts schedules and keys, and fails a run that has none", () => {
  const logs = cleanLogs();
  const counts = { due: 2, cancelled: 1, replaced: 1, keys: 1, duplicates: 1 };
  assertEquals(judge(logs).later.counts, counts);
  drop({ client: "s" })(logs);
  const idle = Object.keys(counts).map((name) => `idle: the run has 0 ${name}`);
  assertEquals(judge(logs).violations, idle);
});

Deno.test("ledger: counts repeats, and not retries", () => {
  const logs = cleanLogs();
  failedFirst("ordered")(logs);
  add(attempt("unordered", 0, 9000))(logs);
  assertEquals(judge(logs).repeats, { ordered: 0, unordered: 1, lone: 0 });
});

Deno.test("ledger: a run is drained once its publishers have finished and all is handled", () => {
  const drained = [() => {}, drop({ type: "finished" }), drop({ role: "lone" })].map((change) => {
    const logs = cleanLogs();
    change(logs);
    return isDrained(logs);
  });
  assertEquals(drained, [true, false, false]);
});
