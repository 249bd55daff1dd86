/** One dot-separated part of a name. */
class Node<T> {
  children: Map<string, Node<T>> | undefined;
  /** What is filed under the name that ends here. */
  values: Set<T> | undefined;
}

/**
 * Values filed under dot-separated names, in a tree of their parts. Either the filed names are
 * patterns and a topic is looked up, or they are topics and a pattern is looked up.
 */
export class NameIndex<T> {
  readonly #root = new Node<T>();

  add(name: string, value: T): void {
    let node = this.#root;
    for (const part of name.split(".")) {
      node.children ??= new Map();
      if (!node.children.has(part)) node.children.set(part, new Node());
      node = node.children.get(part)!;
    }
    node.values ??= new Set();
    node.values.add(value);
  }

  delete(name: string, value: T): void {
    remove(this.#root, name.split("."), value);
  }

  matching(name: string): T[] {
    const parts = name.split(".");
    const found: T[] = [];
    const visit = (node: Node<T> | undefined, depth: number, rest: boolean): void => {
      if (node === undefined) return;
      if (rest || depth === parts.length) node.values?.forEach((value) => found.push(value));
      const part = rest ? ">" : parts[depth];
      if (part === "*" || part === ">") {
        node.children?.forEach((child) => visit(child, depth + 1, part === ">"));
      } else if (part !== undefined) {
        visit(node.children?.get(part), depth + 1, false);
        visit(node.children?.get("*"), depth + 1, false);
        visit(node.children?.get(">"), parts.length, false);
      }
    };
    visit(this.#root, 0, false);
    return found;
  }
}

/** Returns whether that leaves nothing at or below `node`. */
function remove<T>(node: Node<T>, [part, ...rest]: string[], value: T): boolean {
  if (part === undefined) {
    node.values?.delete(value);
  } else {
    const child = node.children?.get(part);
    if (child && remove(child, rest, value)) node.children!.delete(part);
  }
  return !node.values?.size && !node.children?.size;
}
