import { isObject } from "../../base/check.ts";
import { show } from "../../base/show.ts";

/** Each part is cut to this many characters, so that a letter always fits its store. */
const MAX_LENGTH = 8192;

/** What is stored of a thrown value. `null` stands for `undefined`. */
export type Thrown = { name: string; message: string; stack: string } | string | null;

export function packThrown(error: unknown): Thrown {
  const text = (value: unknown) => String(value).slice(0, MAX_LENGTH);
  try {
    if (error instanceof Error) {
      return {
        name: text(error.name),
        message: text(error.message),
        stack: text(error.stack ?? ""),
      };
    }
    if (error === undefined) return null;
    // `String` would make "[object Object]" of such an object.
    const lacksText = isObject(error) && error.toString === Object.prototype.toString;
    return text(lacksText ? JSON.stringify(error) : error);
  } catch {
    return show(error);
  }
}

export function unpackThrown(thrown: Thrown): unknown {
  if (thrown === null) return undefined;
  if (typeof thrown === "string") return thrown;
  const { name, message, stack } = thrown;
  return Object.assign(new Error(message), { name, stack });
}
