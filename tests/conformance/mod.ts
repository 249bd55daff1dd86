import "./back_pressure.ts";
import "./batches.ts";
import "./dead_letters.ts";
import "./durability.ts";
import "./groups.ts";
import "./ordering.ts";
import "./patterns.ts";
import "./publishing.ts";
import "./reading.ts";
import "./replay.ts";
import "./retry.ts";
import "./stalls.ts";
import "./stopping.ts";
import "./topics.ts";

export { conform } from "./harness.ts";
