import { element, renderMarkdown } from "./markdown.js";
import { renderTimeline } from "./timeline.js";

const $ = (id) => document.getElementById(id);

let messages = [];
let running = null; // the AbortController of the answer under way
let key = "";

// The key lasts as long as the tab, where the browser allows storage at all.
function withStorage(use) {
  try {
    use(sessionStorage);
  } catch {}
}

async function call(path, options = {}) {
  // A header holds bytes, and a key may be any text.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${bytes}` };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) {
    $("key").focus();
    throw new Error(key ? "That API key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("problem").textContent = "";
    $("message").focus();
  } catch (error) {
    $("problem").textContent = error.message;
    if (error.status === 503) setTimeout(showModel, 1000);
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (pending + piece.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (!event.startsWith("data: ")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

// Keeps the newest text in view, unless the reader has scrolled up.
function following(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

class Turn {
  text = "";
  #frame = 0;
  #thought = element("div", {});
  #thinking = element("details", { hidden: true }, [element("summary", {}, ["Thinking"]), this.#thought]);
  #body = element("div", { className: "text" });
  #answer = element("div", { className: "answer", ariaBusy: "true" }, [this.#thinking, this.#body]);

  constructor(question) {
    this.node = element("article", {}, [element("p", { className: "question" }, [question]), this.#answer]);
  }

  add({ content, reasoning_content: thought }) {
    if (thought) {
      this.#thinking.hidden = false;
      this.#thought.append(thought);
    }
    if (!content) return;
    this.text += content;
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    following(() => this.#body.replaceChildren(renderMarkdown(this.text)));
  }

  end(notes, timeline = "") {
    this.#draw();
    const lines = notes.map((note) => element("p", { className: "note" }, [note]));
    following(() => this.#answer.append(...lines, timeline));
    this.#answer.ariaBusy = "false";
  }
}

async function stream(turn, conversation, signal) {
  const request = { messages: conversation, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  let report, usage;
  for await (const chunk of chunksOf(response)) {
    turn.add(chunk.choices[0]?.delta ?? {});
    if (chunk.plan) report = chunk;
    usage = chunk.usage;
  }
  const full = report.choices[0].finish_reason === "length" ? ["The context is full; start a new chat."] : [];
  turn.end([...report.notes, ...full], renderTimeline(report, usage.completion_tokens));
}

function setMessage(text) {
  const box = $("message");
  if (text !== undefined) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

async function ask(question) {
  const history = messages;
  const asked = { role: "user", content: question };
  const turn = new Turn(question);
  running = new AbortController();
  $("send").textContent = "Stop";
  $("problem").textContent = "";
  $("hint").hidden = true;
  $("turns").append(turn.node);
  turn.node.scrollIntoView(false);
  try {
    await stream(turn, [...history, asked], running.signal);
    history.push(asked, { role: "assistant", content: turn.text });
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (!stopped) $("problem").textContent = error.message;
    if (turn.text) {
      history.push(asked, { role: "assistant", content: turn.text });
      turn.end([stopped ? "Stopped." : "Cut short."]);
    } else if (history === messages) {
      // Nothing came of it, so the question goes back to be edited or sent again.
      turn.node.remove();
      setMessage([question, $("message").value].filter(Boolean).join("\n"));
    }
  }
  running = null;
  $("send").textContent = "Send";
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = $("message").value;
  $("message").focus();
  if (running) return running.abort();
  if (!question.trim()) return;
  setMessage("");
  ask(question);
});

$("message").addEventListener("input", () => setMessage());
$("message").addEventListener("keydown", (event) => {
  // An input method's Enter only picks a word; Safari marks that one by its code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});

$("reset").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  $("hint").hidden = false;
  $("message").focus();
});

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  withStorage((storage) => storage.setItem("key", key));
  showModel();
});

withStorage((storage) => (key = storage.getItem("key") ?? ""));
showModel();
