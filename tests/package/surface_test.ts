// What the package exports and imports.

import { assert, assertEquals } from "@std/assert";
import { ROOT, runDeno } from "../support/process.ts";

const { exports: ENTRIES } = JSON.parse(Deno.readTextFileSync(`${ROOT}deno.json`));

/** Each folder may import only those before it, and engines none of `delivery` or `broker`. */
const SHARED = ["base", "channel", "storage"];
const MAY_IMPORT = {
  base: [],
  channel: ["base"],
  storage: ["base"],
  log: ["base", "storage"],
  codec: ["base", "storage"],
  memory: ["base", "storage", "log"],
  clock: ["base", "channel"],
  sqlite: ["base", "storage", "log", "codec", "clock"],
  nats: ["base", "channel", "storage", "codec", "clock"],
  delivery: SHARED,
  broker: [...SHARED, "memory", "delivery"],
  otel: ["base", "storage", "delivery", "broker"],
  cli: [...SHARED, "codec", "sqlite", "delivery", "broker"],
};

async function json(...args) {
  return JSON.parse((await runDeno([...args, "--json"])).stdout);
}

/** From each module of an entry point's graph to what it imports. */
async function graphOf(entry) {
  const { modules } = await json("info", entry);
  return new Map(modules.map(({ specifier, dependencies = [] }) => [
    specifier,
    dependencies.map(({ code, type }) => ({ url: (code ?? type).specifier, typeOnly: !code })),
  ]));
}

Deno.test("package: the exports are those in exports.txt", async () => {
  const lines = [];
  for (const [name, file] of Object.entries(ENTRIES)) {
    const [{ symbols, module_doc }] = Object.values((await json("doc", file)).nodes);
    assert(module_doc.tags.some(({ kind }) => kind === "example"), `${name} has no example`);
    const values = await import(`${ROOT}${file}`);
    const kindOf = (symbol) => symbol in values ? "value" : "type";
    lines.push(...symbols.map((symbol) => `${name} ${kindOf(symbol.name)} ${symbol.name}`).sort());
  }
  assertEquals(
    lines,
    Deno.readTextFileSync(new URL("exports.txt", import.meta.url)).trim().split("\n"),
  );
});

for (const [name, file] of Object.entries(ENTRIES)) {
  Deno.test(`package: "${name}" has no dependency, and its imports point one way`, async () => {
    const graph = await graphOf(file);
    const allowed = /sqlite|nats|cli/.test(name) ? /^(file|node):/ : /^file:/;
    assertEquals([...graph.keys()].filter((url) => !allowed.test(url)), []);

    const layerOf = (url) => url.match(/\/src\/(?:engines\/)?(\w+)\/[\w/]+\.ts$/)?.[1];
    for (const [url, imports] of graph) {
      for (const next of imports) {
        const [from, to] = [url, next.url].map(layerOf);
        assert(from || !url.includes("/src/"), `${url} is in no layer`);
        const allowed = !from || !to || from === to || MAY_IMPORT[from].includes(to);
        assert(allowed, `${url} → ${next.url}`);
      }
    }

    // Inside a folder, types may refer to each other. Code may not.
    const done = new Set();
    const visit = (url, path) => {
      assert(!path.includes(url), `A cycle: ${[...path, url].join(" → ")}`);
      if (done.has(url)) return;
      for (const next of graph.get(url)) if (!next.typeOnly) visit(next.url, [...path, url]);
      done.add(url);
    };
    for (const url of graph.keys()) visit(url, []);
  });
}
