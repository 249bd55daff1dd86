/**
 * Traces and metrics, by OpenTelemetry's conventions for messaging. The package has no dependency
 * on OpenTelemetry: you hand in its API.
 *
 * @example
 * ```ts
 * import { Broker } from "@sluice/broker";
 * import { openTelemetry, type OpenTelemetryApi } from "@sluice/broker/otel";
 *
 * // With import * as api from "npm:@opentelemetry/api@1":
 * //   await work(api);
 * async function work(api: OpenTelemetryApi): Promise<void> {
 *   await using broker = new Broker({ telemetry: openTelemetry(api) });
 *   broker.subscribe("jobs", ({ payload }) => console.log(payload)); // in a span "process jobs"
 *   await broker.publish("jobs", "resize"); // whose parent is this "send jobs"
 * }
 * ```
 *
 * @module
 */

import { check, type Rule } from "../base/check.ts";
import { type Observer, START, type Telemetry } from "../delivery/telemetry.ts";
import type { OpenTelemetryApi } from "./api.ts";
import { Attempts } from "./attempts.ts";
import { traceSend } from "./send.ts";
import { Signals } from "./signals.ts";

export type { OpenTelemetryApi };

const API: Rule = {
  allowed: 'the whole module, from import * as api from "@opentelemetry/api"',
  is: (api) =>
    ["ROOT_CONTEXT", "context", "propagation", "trace", "metrics"]
      .every((name) => Object(api)[name] !== undefined),
};

/**
 * A broker's `telemetry`, which sends spans and metrics to the SDK that is registered with `api`.
 * Register that before `new Broker`. A failure in it raises one `error` event, and breaks nothing.
 */
export function openTelemetry(api: OpenTelemetryApi): Telemetry {
  check(api, API, "the API", "use OpenTelemetry");
  return {
    [START](broker): Observer {
      const signals = new Signals(api, broker);
      return {
        send: traceSend(signals),
        member: (group, name) => new Attempts(signals, group, name),
        close: () => signals.close(),
      };
    },
  };
}
