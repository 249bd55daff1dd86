/**
 * `AsyncIterableIterator<T, undefined>`, which TypeScript before 5.6 cannot spell.
 * @internal
 */
export type AsyncItems<T> = AsyncIterator<T, undefined> & AsyncIterableIterator<T>;
