/** A registration that can be withdrawn. Cancelling twice, or too late, does nothing. */
export interface Cancel {
  cancel(): void;
}

/** One value's place in a {@linkcode Queue}. */
export class Place<T> implements Cancel {
  readonly value: T;
  /** The queue that this place is in, if any. */
  queue: Queue<T> | undefined;
  previous: Place<T> | undefined;
  next: Place<T> | undefined;

  constructor(value: T) {
    this.value = value;
  }

  cancel(): void {
    const { queue, previous, next } = this;
    if (queue === undefined) return;
    if (previous === undefined) queue.first = next;
    else previous.next = next;
    if (next === undefined) queue.last = previous;
    else next.previous = previous;
    queue.size--;
    this.queue = this.previous = this.next = undefined;
  }
}

/** A first-come, first-served line that any value can leave in constant time. */
export class Queue<T> {
  first: Place<T> | undefined;
  last: Place<T> | undefined;
  size = 0;

  push(value: T): Place<T> {
    return this.append(new Place(value));
  }

  /** Puts a place that is in no queue at the end of this one. */
  append(place: Place<T>): Place<T> {
    place.queue = this;
    place.previous = this.last;
    if (this.last === undefined) this.first = place;
    else this.last.next = place;
    this.size++;
    return this.last = place;
  }

  /** Puts a place that is in no queue just before `next`, by default at the front. */
  prepend(place: Place<T>, next: Place<T> | undefined = this.first): Place<T> {
    if (next === undefined) return this.append(place);
    place.queue = this;
    place.previous = next.previous;
    place.next = next;
    if (next.previous === undefined) this.first = place;
    else next.previous.next = place;
    this.size++;
    return next.previous = place;
  }

  shift(): T | undefined {
    const first = this.first;
    first?.cancel();
    return first?.value;
  }

  /** A snapshot, so the queue may change while it is walked. */
  values(): T[] {
    const values: T[] = [];
    for (let place = this.first; place; place = place.next) values.push(place.value);
    return values;
  }
}
