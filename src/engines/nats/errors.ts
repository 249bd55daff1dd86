import { show } from "../../base/show.ts";

/** How long to keep trying. A cluster takes up to 10 s to replace a leader. */
export const RETRY_FOR_MS = 15_000;

/** JetStream's `err_code`s. */
export const CODES = {
  noPeers: 10005,
  unavailable: 10008,
  noConsumer: 10014,
  tooManyConsumers: 10026,
  noMessage: 10037,
  noSequence: 10043,
  invalidStream: 10052,
  deleteFailed: 10057,
  streamExists: 10058,
  noStream: 10059,
  wrongLastId: 10070,
  wrongLastSequence: 10071,
  storeFailed: 10077,
  offline: 10118,
  ackPendingTooHigh: 10121,
  idInProcess: 10158,
  sequenceUnavailable: 10163,
  sequenceInProcess: 10164,
  overloaded: 10167,
  duplicateBatch: 10201,
  tooManyBatches: 10210,
} as const;

/** The codes that are worth a retry. */
export const TRANSIENT: readonly number[] = [
  CODES.noPeers,
  CODES.unavailable,
  CODES.offline,
  CODES.sequenceUnavailable,
  CODES.overloaded,
  CODES.tooManyBatches,
];

export interface ApiError {
  err_code: number;
  description: string;
}

export function describeError({ err_code, description }: ApiError): string {
  return `${show(description)} (code ${err_code})`;
}

/** JetStream has answered a request with an error. */
export class Refused extends Error {
  readonly code: number;

  constructor(error: ApiError) {
    super(`NATS refused: ${describeError(error)}`);
    this.code = error.err_code;
  }
}

export function isRefusal(error: unknown, code: number): boolean {
  return error instanceof Refused && error.code === code;
}

/** The server's permissions do not let this user publish or subscribe to a subject. */
export class Denied extends Error {
  readonly operation: "publish" | "subscribe";
  readonly subject: string;

  constructor(operation: Denied["operation"], subject: string) {
    super(`The NATS user has no permission to ${operation} to ${JSON.stringify(subject)}`);
    this.operation = operation;
    this.subject = subject;
  }
}

/** JetStream has been out of reach for as long as a call waits. */
export class Unanswered extends Error {
  /** `last` is what the server said instead, if anything. */
  constructor(last?: string) {
    const detail = last === undefined ? "" : `. The server said: ${last}`;
    super(`NATS JetStream did not answer for ${RETRY_FOR_MS / 1000} s${detail}`);
  }
}
