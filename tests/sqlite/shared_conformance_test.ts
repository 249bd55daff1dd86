import { conform } from "../conformance/mod.ts";
import { rigOf } from "./support.ts";

conform(rigOf("shared sqlite", ["durable", "owner", "shared"], { shared: true }));
