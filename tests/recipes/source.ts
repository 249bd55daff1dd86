// The tests run the very code that the docs show.

/** Returns the first fenced block under a heading of a page in docs/. */
export function sourceOf(page, heading) {
  const text = Deno.readTextFileSync(new URL(`../../docs/${page}.md`, import.meta.url));
  const section = text.split(/^## /m).find((part) => part.startsWith(`${heading}\n`));
  const source = section?.match(/^```ts(?: ignore)?\n(.*?)^```$/ms)?.[1];
  if (!source) throw new Error(`docs/${page}.md has no code under "${heading}"`);
  return source;
}

export function importRecipe(page, heading) {
  return import(`data:application/typescript,${encodeURIComponent(sourceOf(page, heading))}`);
}
