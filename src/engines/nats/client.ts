// The little that the engine needs of a NATS client, so that the package depends on none.

/** The headers of a NATS message. */
export interface NatsHeaders {
  /** The status of a message that the server itself sent, or else 0. */
  readonly code: number;
  /** The text that goes with that status. */
  readonly description?: string | undefined;
  /** The first value of a header, or `""`. */
  get(name: string): string;
  /** Sets a header. */
  set(name: string, value: string): void;
  /** The names of all headers. */
  keys(): string[];
}

/** A NATS message. */
export interface NatsMessage {
  /** Its subject. */
  readonly subject: string;
  /** Its payload. */
  readonly data: Uint8Array;
  /** Where an answer goes. */
  readonly reply?: string | undefined;
  /** Its headers. */
  readonly headers?: NatsHeaders | undefined;
}

/** A NATS subscription. */
export interface NatsSubscription {
  /** Ends it at once. */
  unsubscribe(): void;
  /** Ends it once the messages that are on their way have come. */
  drain(): Promise<void>;
}

/** What `connect()` of the official NATS clients resolves with. */
export interface NatsConnection {
  /** What the server has said of itself. Unset while the client reconnects. */
  readonly info?: {
    readonly max_payload: number;
    readonly jetstream?: boolean;
    readonly version?: string;
    readonly server_id?: string;
    readonly client_id?: number;
  } | undefined;
  /** What it was opened with. */
  readonly options?: { readonly inboxPrefix?: string | undefined } | undefined;
  /** Whether it is closed for good. */
  isClosed(): boolean;
  /** Resolves once the server has all that was sent so far. It tells a slow link from a loss. */
  flush?(): Promise<unknown>;
  /** Its events, among which are the server's errors, such as a refused permission. */
  status?(): AsyncIterable<{ readonly type: string; readonly error?: Error }>;
  /** Sends a message. */
  publish(
    subject: string,
    data?: Uint8Array,
    options?: { reply?: string; headers?: NatsHeaders },
  ): void;
  /** Listens on a subject. */
  subscribe(
    subject: string,
    options: { callback(error: Error | null, message: NatsMessage): void },
  ): NatsSubscription;
}
