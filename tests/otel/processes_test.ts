import { assertEquals } from "@std/assert";
import { startProcess, tempDir } from "../support/process.ts";
import { until } from "../support/waiting.ts";

const TRACE = "0af7651916cd43dd8448eb211c80319c";
const CALLER = "b7ad6b7169203331";

/** Takes OTLP as JSON. */
function startCollector() {
  const spans = [];
  /** The latest data points of each metric of Sluice's. */
  const metrics = new Map();
  const server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen() {} }, async (request) => {
    const { resourceSpans = [], resourceMetrics = [] } = await request.json().catch(() => ({}));
    spans.push(
      ...resourceSpans.flatMap(({ scopeSpans }) => scopeSpans).flatMap(({ spans }) => spans),
    );
    for (const scope of resourceMetrics.flatMap(({ scopeMetrics }) => scopeMetrics)) {
      if (scope.scope.name !== "@sluice/broker") continue;
      for (const { name, sum, gauge, histogram } of scope.metrics) {
        metrics.set(name, (sum ?? gauge ?? histogram).dataPoints);
      }
    }
    return Response.json({});
  });
  const totalOf = (name) =>
    metrics.get(name)?.reduce((sum, p) => sum + Number(p.count ?? p.asDouble ?? p.asInt), 0);
  const url = `http://127.0.0.1:${server.addr.port}`;
  return { url, spans, totalOf, [Symbol.asyncDispose]: () => server.shutdown() };
}

for (const provider of ["the SDK", "Deno"]) {
  Deno.test(`otel: with ${provider}, one trace runs from a request into another process`, async () => {
    using dir = tempDir();
    await using collector = startCollector();
    const env = provider !== "Deno" ? {} : {
      OTEL_DENO: "true",
      OTEL_EXPORTER_OTLP_ENDPOINT: collector.url,
      OTEL_EXPORTER_OTLP_PROTOCOL: "http/json",
      OTEL_METRIC_EXPORT_INTERVAL: "200",
      OTEL_BSP_SCHEDULE_DELAY: "50",
    };
    const start = (role) =>
      startProcess(Deno.execPath(), [
        ...["run", "-A", "--quiet", "tests/otel/service.ts", role, `${dir.path}/store.db`],
        ...provider === "Deno" ? [] : [collector.url],
      ], { env: { NO_COLOR: "1", ...env } });

    await using web = start("web");
    const port = await until(
      () => (assertEquals(web.output.stderr, ""), parseInt(web.output.stdout)),
    );
    const headers = { traceparent: `00-${TRACE}-${CALLER}-01` };
    const id = await (await fetch(`http://127.0.0.1:${port}`, { method: "POST", headers })).text();
    const { totalOf } = collector;
    await until(() => totalOf("sluice.subscription.lag") === 1);
    await until(() => totalOf("sluice.subscription.oldest_age") > 0);
    await using worker = start("worker");

    const inTrace = () => collector.spans.filter(({ traceId }) => traceId === TRACE);
    const treeOf = (parent) =>
      inTrace().filter(({ parentSpanId }) => parentSpanId === parent)
        .map(({ name, spanId }) => [name, ...treeOf(spanId)]);
    await until(() => inTrace().length >= 8);
    const attempt = ["process mail", ["smtp"]];
    assertEquals(treeOf(CALLER), [["POST", ["send mail", attempt, attempt, attempt]]]);
    const valueOf = ({ attributes }, name) =>
      String(Object.values(attributes.find(({ key }) => key === name).value)[0]);
    const attempts = inTrace().filter(({ name }) => name === "process mail").map((span) =>
      [
        valueOf(span, "sluice.attempt"),
        valueOf(span, "messaging.message.id"),
        span.status.code ?? 0,
      ]
        .join()
    );
    assertEquals(attempts.sort(), [`1,${id},2`, `2,${id},2`, `3,${id},0`]);

    const totals = {
      "messaging.client.sent.messages": 1,
      "messaging.client.operation.duration": 1,
      "messaging.client.consumed.messages": 3,
      "messaging.process.duration": 3,
      "sluice.subscription.lag": 0,
      "sluice.subscription.oldest_age": 0,
      "sluice.dead_letters": 0,
    };
    for (const [name, total] of Object.entries(totals)) await until(() => totalOf(name) === total);
    for (const { stdin, done } of [web, worker]) {
      await stdin.close();
      const { code, stderr } = await done;
      assertEquals([code, stderr], [0, ""]);
    }
  });
}
