const SEED = 0x9747b28c;
const MIX = 0x5bd1e995;

/**
 * The UTF-8 of `text`, as a string with one character for each byte. `TextEncoder` is slower for
 * short text, and Jest's jsdom has none.
 */
function utf8(text: string): string {
  return /[^ -~]/.test(text) ? unescape(encodeURIComponent(text.toWellFormed())) : text;
}

/** Kafka's choice: the 32-bit MurmurHash2 of the key's UTF-8, sign bit cleared, modulo the count. */
export function partitionOf(key: string, partitions: number): number {
  const bytes = utf8(key);
  const { length } = bytes;
  let hash = SEED ^ length;
  let word = 0;
  for (let i = 0; i < length; i++) {
    word |= bytes.charCodeAt(i) << (i & 3) * 8;
    if ((i & 3) < 3) continue;
    word = Math.imul(word, MIX);
    hash = Math.imul(hash, MIX) ^ Math.imul(word ^ word >>> 24, MIX);
    word = 0;
  }
  if (length & 3) hash = Math.imul(hash ^ word, MIX);
  hash = Math.imul(hash ^ hash >>> 13, MIX);
  return ((hash ^ hash >>> 15) & 0x7fffffff) % partitions;
}
