// `deno task test` and `deno task simulate`: picks the real @std packages or their stand-ins.
// Arguments go to `deno test`. SLUICE_IMPORT_MAP names another import map to use.

const FETCH_TIMEOUT_MS = 30_000;
const OFFLINE_MAP = "tests/offline/import_map.json";

async function canFetchStd() {
  const { success } = await new Deno.Command(Deno.execPath(), {
    args: ["cache", "tests/offline/strictness_test.ts"],
    signal: AbortSignal.timeout(FETCH_TIMEOUT_MS),
  }).output();
  return success;
}

let importMap = Deno.env.get("SLUICE_IMPORT_MAP");
if (!importMap && (Deno.env.get("SLUICE_OFFLINE") === "1" || !await canFetchStd())) {
  console.log("The @std packages were not fetched from JSR: using the stand-ins in tests/offline.");
  importMap = OFFLINE_MAP;
}

const flags = ["-A", "--no-check", ...importMap ? ["--import-map", importMap] : []];
const [first, ...rest] = Deno.args;
const args = first === "--simulate"
  ? ["run", ...flags, "tests/simulation/main.ts", ...rest]
  : ["test", ...flags, "--doc", "--parallel", "--v8-flags=--expose-gc", ...Deno.args];
const { code } = await new Deno.Command(Deno.execPath(), { args }).spawn().status;
Deno.exit(code);
