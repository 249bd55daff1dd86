import { check, isObject, type Rule } from "../base/check.ts";
import { isLabel, NAME } from "../base/rules.ts";
import type { GroupSpec } from "./engine.ts";

export type Selector = GroupSpec["topics"];

const TOPICS: Rule = {
  allowed: "a name, a list of at least one name, or { match: pattern }",
  is: (value) =>
    typeof value === "string" || Array.isArray(value) && value.length > 0 ||
    isObject(value) && Object.keys(value).join() === "match",
};

const PATTERN: Rule = {
  allowed: 'text of 1 to 255 characters, with no control character and ">" only as the last part',
  is: (value) => typeof value === "string" && isLabel(value) && !/(^|\.)>\./.test(value),
};

/** Checks the topics that a caller has given, and returns them in a form that can be compared. */
export function selectorOf(topics: unknown, action: string): Selector {
  check(topics, TOPICS, "topics", action);
  if (isObject(topics)) {
    check(topics.match, PATTERN, "the pattern", action);
    return { match: topics.match as string };
  }
  const names = Array.isArray(topics) ? [...new Set(topics)] : [topics];
  for (const name of names) check(name, NAME, "a topic name", action);
  return names.sort();
}

/** What error messages and generated names call it. */
export function labelOf(selector: Selector): string {
  return "match" in selector ? selector.match : selector.join(",");
}

export function namesOf(selector: Selector): readonly string[] {
  return "match" in selector ? [] : selector;
}

export function isSame(one: Selector, other: Selector): boolean {
  return JSON.stringify(one) === JSON.stringify(other);
}

export function isWildcard(part: string): boolean {
  return part === "*" || part === ">";
}

/** Whether there could be a topic that both select. */
export function overlap(one: Selector, other: Selector): boolean {
  if (!("match" in one)) return one.some((name) => selects(other, name));
  if (!("match" in other)) return overlap(other, one);
  const theirs = other.match.split(".");
  const ours = one.match.split(".");
  for (const [i, part] of ours.entries()) {
    if (i === theirs.length) return false;
    if (part === ">" || theirs[i] === ">") return true;
    if (part !== theirs[i] && part !== "*" && theirs[i] !== "*") return false;
  }
  return ours.length === theirs.length;
}

export function selects(selector: Selector, name: string): boolean {
  if (!("match" in selector)) return selector.includes(name);
  const pattern = selector.match.split(".");
  const parts = name.split(".");
  const open = pattern.at(-1) === ">";
  return (open ? parts.length >= pattern.length : parts.length === pattern.length) &&
    pattern.every((part, i) => isWildcard(part) || part === parts[i]);
}
