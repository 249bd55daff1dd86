import { conform } from "../conformance/mod.ts";
import { rigOf } from "./support.ts";

conform(rigOf("sqlite", ["durable", "owner"]));
