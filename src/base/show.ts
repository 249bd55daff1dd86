const MAX_LENGTH = 300;
const MAX_LISTED = 5;
const MAX_CAUSES = 32;

/** Any value as one short line that is safe in a log. Never throws. */
export function show(value: unknown): string {
  let text: string;
  try {
    text = describe(value);
  } catch {
    text = "an object";
  }
  if (text.length > MAX_LENGTH) text = `${text.slice(0, MAX_LENGTH)}…`;
  return text.replace(/[\p{Cc}\u2028\u2029]/gu, escapeChar);
}

/** One UTF-16 unit as JSON would escape it. */
export function escapeChar(char: string): string {
  return `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
}

/** Like `show`, for what was thrown: it has the message of any object, and the root cause. */
export function explain(error: unknown): string {
  type Thrown = { message?: unknown; cause?: unknown; errors?: unknown[] } | null | undefined;
  const headline = (thrown: Thrown) => {
    const text = show(thrown);
    const bare = typeof thrown?.message === "string" && text.startsWith("an ");
    return bare ? show(thrown.message) : text;
  };
  try {
    let root = error as Thrown;
    // The count ends a cycle.
    for (let depth = 0; depth < MAX_CAUSES; depth++) {
      root = root?.cause ?? root?.errors?.[0] ?? root;
    }
    const cause = root === error ? "" : headline(root);
    const text = headline(error as Thrown);
    return text.includes(cause) ? text : `${text}, caused by ${cause}`;
  } catch {
    return show(error);
  }
}

/** The first few of `items`, and how many more there are. */
export function list<T>(items: readonly T[], showOne: (item: T) => string): string {
  const more = items.length - MAX_LISTED;
  return items.slice(0, MAX_LISTED).map(showOne).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

function describe(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "function") return "a function";
  if (typeof value === "bigint") return `${value}n`;
  if (Array.isArray(value)) return "an array";
  return String(value).replace(/^\[object (\w+)\]$/, "an instance of $1");
}
