import { conform } from "./conformance/mod.ts";
import { turns } from "./support/waiting.ts";

conform({
  name: "memory",
  traits: ["memory", "owner"],
  prepare: () => ({ engine: () => undefined, quiet: () => turns(3) }),
});
