const SEED = 0x9747b28c;
const MIX = 0x5bd1e995;

const encoder = new TextEncoder();
const scratch = new Uint8Array(768);

/** Kafka's choice: the 32-bit MurmurHash2 of the key's UTF-8, sign bit cleared, modulo the count. */
export function partitionOf(key: string, partitions: number): number {
  // A UTF-16 unit takes at most three bytes.
  const bytes = key.length * 3 <= scratch.length ? scratch : new Uint8Array(key.length * 3);
  const length = encoder.encodeInto(key, bytes).written;
  let hash = SEED ^ length;
  let word = 0;
  for (let i = 0; i < length; i++) {
    word |= bytes[i]! << (i & 3) * 8;
    if ((i & 3) < 3) continue;
    word = Math.imul(word, MIX);
    hash = Math.imul(hash, MIX) ^ Math.imul(word ^ word >>> 24, MIX);
    word = 0;
  }
  if (length & 3) hash = Math.imul(hash ^ word, MIX);
  hash = Math.imul(hash ^ hash >>> 13, MIX);
  return ((hash ^ hash >>> 15) & 0x7fffffff) % partitions;
}
