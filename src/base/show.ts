const MAX_LENGTH = 300;

/** Any value as one short line that is safe in a log. Never throws. */
export function show(value: unknown): string {
  let text: string;
  try {
    text = typeof value === "string"
      ? JSON.stringify(value)
      : typeof value === "function"
      ? "a function"
      : typeof value === "bigint"
      ? `${value}n`
      : Array.isArray(value)
      ? "an array"
      : String(value).replace(/^\[object (\w+)\]$/, "an instance of $1");
  } catch {
    text = "an object";
  }
  if (text.length > MAX_LENGTH) text = `${text.slice(0, MAX_LENGTH)}…`;
  return text.replace(
    /[\p{Cc}\u2028\u2029]/gu,
    (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}
