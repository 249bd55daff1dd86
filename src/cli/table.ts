// Text for people, within 100 columns.

import { printable } from "./output.ts";

const COLUMNS = 100;
const GAP = "  ";
/** The most lines that a note takes. */
const NOTE_LINES = 3;

/** What a terminal gives two cells: emoji, and the scripts and forms of East Asia. */
const WIDE =
  /\p{Emoji_Presentation}|[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe0f-\ufe6f\uff00-\uff60\uffe0-\uffe6\u{1b000}-\u{1b2ff}\u{20000}-\u{3fffd}]/u;

function widthOf(text: string): number {
  let width = 0;
  for (const char of text) width += /\p{Mn}/u.test(char) ? 0 : WIDE.test(char) ? 2 : 1;
  return width;
}

/** The longest start of `text` that fits. */
function startOf(text: string, width: number): string {
  let start = "";
  for (const char of text) {
    width -= widthOf(char);
    if (width < 0) break;
    start += char;
  }
  return start;
}

function fit(text: string, width: number): string {
  return startOf(text, width) === text ? text : `${startOf(text, width - 1)}…`;
}

/** Names that are alike tend to differ at their ends. */
function fitName(text: string, width: number): string {
  if (widthOf(text) <= width) return text;
  const reverse = (text: string) => [...text].reverse().join("");
  const end = reverse(startOf(reverse(text), Math.floor(width / 2)));
  return fit(text, width - widthOf(end)) + end;
}

export interface Row {
  /** A number is set to the right. */
  readonly cells: readonly (string | number)[];
  /** Lines that follow it, from `note`. */
  readonly notes?: readonly string[];
}

/** If it is too wide, the widest columns are cut, though never the `whole` one. */
export function table(headings: readonly string[], rows: readonly Row[], whole?: string): string[] {
  const textOf = (cell: string | number) => printable(cell.toLocaleString("en"));
  const lines = [headings, ...rows.map(({ cells }) => cells.map(textOf))];
  const widths = headings.map((_, i) =>
    lines.reduce((most, line) => Math.max(most, widthOf(line[i]!)), 0)
  );
  const room = COLUMNS - GAP.length * (widths.length - 1);
  while (widths.reduce((sum, width) => sum + width) > room) {
    const cuttable = widths.map((width, i) => headings[i] === whole ? 0 : width);
    widths[cuttable.indexOf(Math.max(...cuttable))]!--;
  }
  const pad = (cell: string, i: number) => {
    const text = fitName(cell, widths[i]!);
    const spaces = " ".repeat(widths[i]! - widthOf(text));
    return typeof rows[0]?.cells[i] === "number" ? spaces + text : text + spaces;
  };
  return lines.flatMap((
    line,
    i,
  ) => [line.map(pad).join(GAP).trimEnd(), ...rows[i - 1]?.notes ?? []]);
}

/** Indented lines of `label` and `text`, which is cut if it takes more than `most`. */
export function note(label: string, text: string, most = NOTE_LINES): string[] {
  const head = `${GAP}${label}`.padEnd(11);
  const width = COLUMNS - head.length;
  const lines: string[] = [];
  let rest = printable(text.slice(0, most * COLUMNS));
  while (lines.length < most - 1 && widthOf(rest) > width) {
    const start = startOf(rest, width);
    const space = start.lastIndexOf(" ");
    lines.push(space > width / 2 ? start.slice(0, space) : start);
    rest = rest.slice(lines.at(-1)!.length).trimStart();
  }
  lines.push(fit(rest, width));
  return lines.map((line, i) => (i === 0 ? head : " ".repeat(head.length)) + line);
}
