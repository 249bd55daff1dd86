// A drain leaves unread what other brokers publish, unless it depends on that being read.

import { assert, assertEquals, assertRejects } from "@std/assert";
import { BrokerClosedError } from "@sluice/broker";
import { record } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { realDelay, until } from "../../support/waiting.ts";
import { test } from "./support.ts";

test("a handler gets another broker's reply while its own closes", async (t) => {
  const [worker, server] = range(2).map(() => t.open());
  const replies = worker.subscribe("replies", { ack: "manual" });
  record(server, "requests", {}, ({ payload }) => server.publish("replies", -payload));
  const answers = [];
  record(worker, "jobs", { group: "g" }, async ({ payload }) => {
    await worker.publish("requests", payload);
    const reply = await replies.receive();
    answers.push(reply.payload), reply.ack();
  });
  await server.stats(), await worker.publishAll("jobs", [1, 2, 3]);
  await worker.close();
  assertEquals(answers, [-1, -2, -3]);
});

test("a worker that closes makes room for the handlers that it waits for", async (t) => {
  const topics = { raw: { capacity: 50 }, clean: { capacity: 4 } };
  const [closing, staying] = range(2).map(() => t.open({ topics }));
  const { seen, subscription } = record(closing, "clean", { group: "c" });
  const refine = ({ payload }) => staying.publish("clean", payload);
  await subscription.ready;
  await record(staying, "raw", { group: "r" }, refine).subscription.ready;
  await record(closing, "raw", { group: "r" }).subscription.ready;
  await staying.publishAll("raw", range(50));
  await closing.close();
  const rest = record(staying, "clean", { group: "c" });
  await staying.drain();
  assertEquals([...seen, ...rest.seen], range(50));
});

test("close ends under traffic, though a publish waits on another topic", async (t) => {
  const [worker, web] = range(2).map(() => t.open({ topics: { full: { capacity: 1 } } }));
  await worker.createGroup("idle", "full");
  await worker.publish("full", 0);
  const refused = assertRejects(() => worker.publish("full", 1), BrokerClosedError);
  // Each message brings on another, so the backlog never runs out.
  const { seen, subscription } = record(worker, "t", {}, async ({ payload }) => {
    await realDelay(1);
    await web.publish("t", payload + 20);
  });
  await subscription.ready;
  await web.publishAll("t", range(20));
  await worker.close();
  await refused;
  assertEquals(seen.slice(0, 20), range(20));
  assert(seen.length <= 40, `It read on to ${seen.length}`);
});

test("close stores its own waiting publishes, though another broker takes the room", async (t) => {
  const [worker, web] = range(2).map(() => t.open({ defaults: { capacity: 2 } }));
  const { seen, subscription } = record(worker, "t", { group: "g" });
  await subscription.ready;
  const own = range(5).map((n) => worker.publish("t", n));
  const closed = worker.close();
  // These commit at once, ahead of the worker's.
  const theirs = [web.publish("t", "a"), web.publish("t", "b"), web.createTopic("u")];
  await Promise.all([...own, ...theirs, closed]);
  assertEquals(seen, ["a", "b", ...range(5)]);
});

test("brokers that fill each other's topics only after they begin to drain both end", async (t) => {
  const brokers = range(2).map(() => t.open({ defaults: { capacity: 2 } }));
  const draining = Promise.withResolvers();
  const readers = brokers.map((broker, n) => {
    broker.subscribe(
      `first.${n}`,
      () => draining.promise.then(() => broker.publish(`next.${n}`, 0)),
    );
    broker.subscribe(`next.${n}`, () => broker.publishAll(`to.${1 - n}`, range(10)));
    return record(broker, `to.${n}`, { group: `g${n}` });
  });
  await Promise.all(readers.map(({ subscription }) => subscription.ready));
  await Promise.all(brokers.map((broker, n) => broker.publish(`first.${n}`, 0)));
  const drains = brokers.map((broker) => broker.drain());
  draining.resolve();
  await Promise.all(drains);
  await until(() => readers.every(({ seen }) => seen.length === 10));
});

test("a broker that waits for another's job still answers it as a group", async (t) => {
  const [closing, staying] = range(2).map(() => t.open());
  const answer = ({ payload }) => closing.publish("replies", -payload);
  await record(closing, "requests", { group: "servers" }, answer).subscription.ready;
  const replies = staying.subscribe("replies");
  const begun = Promise.withResolvers();
  const answers = [];
  const { seen, subscription } = record(staying, "jobs", { group: "g" }, async ({ payload }) => {
    await begun.promise;
    await staying.publish("requests", payload);
    answers.push((await replies.receive()).payload);
  });
  await subscription.ready, await staying.publish("jobs", 1);
  await until(() => seen.length === 1);
  await record(closing, "jobs", { group: "g" }).subscription.ready;
  const closed = closing.close();
  begun.resolve();
  await closed;
  assertEquals(answers, [-1]);
});

test("a handler that acknowledges first gets room for all that it then publishes", async (t) => {
  const [worker, other] = range(2).map(() => t.open({ defaults: { capacity: 4 } }));
  const fanOut = (message) => (message.ack(), worker.publishAll("render", range(400)));
  const render = ({ payload }) => other.publish("results", payload);
  const [jobs, rendered, results] = [
    record(worker, "jobs", { group: "j" }, fanOut),
    record(other, "render", { group: "r" }, render),
    record(worker, "results", { group: "s" }),
  ];
  await Promise.all([jobs, rendered, results].map(({ subscription }) => subscription.ready));
  await worker.publish("jobs", 1);
  await worker.close();
  const rest = record(other, "results", { group: "s" });
  await until(() => results.seen.length + rest.seen.length === 400);
  assertEquals([...results.seen, ...rest.seen], range(400));
});

test("a group may leave out a topic that it has finished during a drain", async (t) => {
  const [broker, worker] = range(2).map(() => t.open());
  await record(worker, ["t", "u"], { group: "g" }).subscription.ready;
  const job = Promise.withResolvers();
  record(broker, "jobs", {}, () => job.promise);
  await broker.publish("jobs", 1);
  const drained = broker.drain();
  await worker.publish("u", 1), await worker.close();
  await broker.createGroup("g", "t");
  job.resolve(), await drained;
  assertEquals(t.count("positions"), 0);
});
