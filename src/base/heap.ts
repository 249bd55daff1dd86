import type { Cancel } from "./queue.ts";

/** One value's place in a {@linkcode Heap}. */
class Node<T> implements Cancel {
  readonly value: T;
  readonly rank: number;
  /** Breaks ties. */
  readonly arrival: number;
  /** The heap's array, and its index there. Only `sift` moves it. */
  readonly nodes: Node<T>[];
  index = 0;

  constructor(value: T, rank: number, arrival: number, nodes: Node<T>[]) {
    this.value = value;
    this.rank = rank;
    this.arrival = arrival;
    this.nodes = nodes;
  }

  cancel(): void {
    if (this.nodes[this.index] !== this) return;
    const last = this.nodes.pop()!;
    if (last !== this) sift(last, this.index);
  }
}

function precedes<T>(a: Node<T>, b: Node<T>): boolean {
  return a.rank === b.rank ? a.arrival < b.arrival : a.rank < b.rank;
}

/** Puts `node` in the vacant slot `index`, or as far above or below it as its rank calls for. */
function sift<T>(node: Node<T>, index: number): void {
  const { nodes } = node;
  const swapWith = (other: Node<T>) => {
    nodes[index] = other;
    [other.index, index] = [index, other.index];
  };
  while (index > 0 && precedes(node, nodes[index - 1 >> 1]!)) swapWith(nodes[index - 1 >> 1]!);
  while (true) {
    const left = nodes[index * 2 + 1];
    const right = nodes[index * 2 + 2];
    const child = right !== undefined && precedes(right, left!) ? right : left;
    if (child === undefined || !precedes(child, node)) break;
    swapWith(child);
  }
  nodes[index] = node;
  node.index = index;
}

/** A binary heap: the lowest rank comes first, and equal ranks in the order they came. */
export class Heap<T> {
  readonly #nodes: Node<T>[] = [];
  #arrivals = 0;

  get size(): number {
    return this.#nodes.length;
  }

  get first(): T | undefined {
    return this.#nodes[0]?.value;
  }

  push(value: T, rank: number): Cancel {
    const node = new Node(value, rank, this.#arrivals++, this.#nodes);
    sift(node, this.size);
    return node;
  }

  shift(): T | undefined {
    const first = this.#nodes[0];
    first?.cancel();
    return first?.value;
  }
}
