/** The page of `chat.ts`. What users write only ever reaches it as text nodes. */
export const PAGE = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Sluice chat</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; max-width: 40rem; margin: 2rem auto; padding: 0 1rem }
  ol { height: 50vh; overflow: auto; padding: 1rem; list-style: none; border: 1px solid #ccc }
  li { overflow-wrap: anywhere }
  form { display: flex; gap: .5rem }
  input, button { font: inherit; min-width: 0; padding: .25rem .5rem }
  #text { flex: 1 }
  #state, i { color: #666 }
</style>
<h1></h1>
<p id="state">connecting</p>
<ol aria-live="polite"></ol>
<form>
  <input id="name" aria-label="Your name" value="guest" size="8" maxlength="30" required>
  <input id="text" aria-label="Message" maxlength="500" autocomplete="off" autofocus required>
  <button>Send</button>
</form>
<script type="module">
  const $ = (selector) => document.querySelector(selector);
  const make = (tag, ...children) => {
    const element = document.createElement(tag);
    element.append(...children);
    return element;
  };
  const room = new URLSearchParams(location.search).get("room") ?? "lobby";
  const url = "/messages?" + new URLSearchParams({ room });
  $("h1").textContent = "#" + room;

  const events = new EventSource(url);
  events.onopen = () => $("#state").textContent = "connected";
  events.onerror = () =>
    $("#state").textContent = events.readyState === events.CLOSED ? "refused" : "reconnecting";
  events.onmessage = ({ data }) => {
    const { name, text, skipped } = JSON.parse(data);
    if (skipped > 0) $("ol").append(make("li", make("i", skipped + " messages missed")));
    $("ol").append(make("li", make("b", name), " ", text));
    $("ol").lastChild.scrollIntoView();
  };

  $("form").onsubmit = async (event) => {
    event.preventDefault();
    const body = JSON.stringify({ name: $("#name").value, text: $("#text").value });
    const response = await fetch(url, { method: "POST", body }).catch(() => null);
    if (response?.ok) $("#text").value = "";
    else $("#state").textContent = "not sent: " + (await response?.text() ?? "no connection");
  };
</script>
</html>`;
