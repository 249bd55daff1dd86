/** What users write only ever reaches the page as text. */
export const PAGE = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Sluice service</title>
<body style="font: 16px/2 system-ui, sans-serif; max-width: 40rem; margin: 2rem auto">
<form action="/signup"><label>Email <input name="email"></label> <button>Sign up</button></form>
<form action="/confirm"><label>Code <input name="code"></label> <button>Confirm</button></form>
<output>Mail, with its code, is printed by the web process.</output>
<ul aria-live="polite"></ul>
<script type="module">
  function show(textContent) {
    const item = Object.assign(document.createElement("li"), { textContent });
    document.querySelector("ul").prepend(item);
  }
  new EventSource("/updates").onmessage = ({ data }) => {
    const { text, skipped } = JSON.parse(data);
    if (skipped > 0) show(skipped + " updates missed");
    show(text);
  };
  document.onsubmit = async (event) => {
    event.preventDefault();
    const body = JSON.stringify(Object.fromEntries(new FormData(event.target)));
    const response = await fetch(event.target.action, { method: "POST", body }).catch(() => null);
    document.querySelector("output").textContent = await response?.text() ?? "No connection";
  };
</script>
</html>`;
