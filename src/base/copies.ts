// A program can end up with two copies of this package, such as its own and a library's. Copies of
// one version recognize each other's channels, engines and errors by the symbols made here.

/** The version in deno.json. */
export const VERSION = "0.2.0";

/** A symbol that is the same in every copy of this version. */
export function sharedSymbol(name: string): symbol {
  return Symbol.for(`${name}@sluice/broker@${VERSION}`);
}

/** Throws if `value` has another version's counterpart of `key`, and so came from that version. */
export function refuseOtherVersion(value: unknown, key: symbol, action: string): void {
  const nameOf = (symbol: symbol) => symbol.description?.split("@")[0];
  for (let holder = Object(value); holder; holder = Object.getPrototypeOf(holder)) {
    for (const symbol of Object.getOwnPropertySymbols(holder)) {
      if (symbol === key || nameOf(symbol) !== nameOf(key)) continue;
      throw new TypeError(
        `Cannot ${action}: the program has two copies of @sluice/broker, ${VERSION} and ` +
          "another version. Use one version for both",
      );
    }
  }
}

/** Has `instanceof` accept such errors from every copy of this version. */
export function shareAcrossCopies(Class: { prototype: Error }, name: string): void {
  const brand = sharedSymbol(name);
  Object.defineProperty(Class.prototype, brand, {});
  Object.defineProperty(Class, Symbol.hasInstance, {
    value(this: typeof Class, value: object): boolean {
      if (this === Class) return brand in Object(value);
      return Object.prototype.isPrototypeOf.call(this.prototype, value); // A user's subclass.
    },
  });
}
