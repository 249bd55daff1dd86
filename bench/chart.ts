import type { Figure } from "./row.ts";

const LABELS = 120;
const PANEL = 230;
const TOP = 70;
const ROW = 26;

/** A panel of bars for each kind of work. It has its own background, so it suits any theme. */
export function drawChart(panels: [work: string, medians: Figure[]][]): string {
  const names = panels[0]![1].map(([name]) => name);
  const width = LABELS + PANEL * panels.length + 10;
  const height = TOP + ROW * names.length + 12;
  const text = (x: number, y: number, content: string, style = ""): string =>
    `<text x="${x}" y="${y}"${style && ` ${style}`}>${content}</text>`;
  const bold = 'font-weight="bold"';
  const title = "Million deliveries a second, read with for await";
  const parts = [
    `<title>${title}</title>`,
    `<rect width="${width}" height="${height}" rx="8" fill="#fff"/>`,
    text(14, 26, title, `font-size="15" ${bold}`),
    ...names.map((name, i) =>
      text(LABELS - 10, TOP + ROW * i + 14, name, `text-anchor="end"${i ? "" : ` ${bold}`}`)
    ),
  ];
  panels.forEach(([work, medians], column) => {
    const x = LABELS + PANEL * column;
    const most = Math.max(...panels.flatMap(([, all]) => all.map(([, value]) => value)));
    parts.push(text(x, TOP - 12, work, bold));
    medians.forEach(([name, value], i) => {
      const y = TOP + ROW * i;
      const length = Math.round(value / most * (PANEL - 55));
      const grey = name[0] === "(" ? "#dfe3e8" : "#9aa5b1";
      const fill = i === 0 ? "#0b72b9" : grey;
      parts.push(
        `<rect x="${x}" y="${y}" width="${length}" height="19" fill="${fill}"/>`,
        text(x + length + 6, y + 14, value.toFixed(1), i ? "" : bold),
      );
    });
  });
  return `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" ` +
    `viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="13" fill="#1f2933">\n` +
    `${parts.map((part) => `  ${part}\n`).join("")}</svg>\n`;
}
