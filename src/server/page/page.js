import { call, chunksOf, setKey } from "./api.js";
import { element } from "./markdown.js";
import { forget, markOpen, newConversation, openConversation, save, savedConversations } from "./saved.js";
import { TurnView } from "./turn.js";

const $ = (id) => document.getElementById(id);

let conversation = openConversation() ?? newConversation("", {});
let running = null; // the AbortController of the answer under way

function showProblem(error) {
  $("problem").textContent = error?.message ?? "";
  $("unlock").hidden = error?.status !== 401;
  if (error?.status === 401) $("key").focus();
}

async function showModels() {
  try {
    const models = (await (await call("v1/models")).json()).data;
    $("model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
    $("model").value = (models.find(({ loaded }) => loaded) ?? models[0])?.id;
    chooseModel();
    showProblem(null);
    $("message").focus();
  } catch (error) {
    showProblem(error);
    if (error.status === 503) setTimeout(showModels, 1000);
  }
}

function chooseModel() {
  if ([...$("model").options].some(({ value }) => value === conversation.model)) $("model").value = conversation.model;
}

function showSaved() {
  const options = savedConversations().map(({ id, turns }) => new Option(turns[0].question.slice(0, 60), id));
  const isSaved = options.some(({ value }) => value === conversation.id);
  $("saved").replaceChildren(...(isSaved ? [] : [new Option("New chat", conversation.id)]), ...options);
  $("saved").value = conversation.id;
  $("delete").disabled = !isSaved;
}

function keep(kept) {
  try {
    if (kept.turns.length > 0) save(kept);
  } catch (error) {
    showProblem(error);
  }
  markOpen(conversation);
  showSaved();
}

function showTurn(turn, index) {
  const view = new TurnView(turn, (question) => askAgain(question, index));
  $("turns").append(view.node);
  $("hint").hidden = true;
  view.node.scrollIntoView(false);
  return view;
}

function showTurns() {
  $("turns").replaceChildren();
  $("hint").hidden = false;
  conversation.turns.forEach((turn, index) => showTurn(turn, index).end());
}

function open(chosen) {
  running?.abort();
  conversation = chosen;
  markOpen(conversation);
  for (const field of $("fields").elements) field.value = conversation.settings[field.name] ?? "";
  chooseModel();
  showSaved();
  showTurns();
  $("message").focus();
}

function requestFor({ settings: { system, ...sampling }, model, turns }) {
  const messages = turns.flatMap(({ question, text }) => [
    { role: "user", content: question },
    { role: "assistant", content: text },
  ]);
  messages.pop();
  if (system) messages.unshift({ role: "system", content: system });
  const numbers = Object.entries(sampling).filter(([, value]) => value !== "");
  const request = Object.fromEntries(numbers.map(([name, value]) => [name, Number(value)]));
  return { ...request, model, messages, stream: true, stream_options: { include_usage: true } };
}

async function stream(request, turn, view, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  let last, usage;
  for await (const chunk of chunksOf(response)) {
    view.add(chunk.choices[0]?.delta ?? {});
    if (chunk.plan) last = chunk;
    usage = chunk.usage;
  }
  const { plan, timeline, timings, decode_device, notes, choices } = last;
  turn.report = { plan, timeline, timings, decode_device, tokens: usage.completion_tokens };
  turn.notes = notes;
  if (choices[0].finish_reason !== "length") return;
  const atLimit = usage.completion_tokens === request.max_tokens;
  notes.push(atLimit ? "The answer reached its longest length." : "The context is full; start a new chat.");
}

function setMessage(text) {
  const box = $("message");
  if (text !== undefined) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

// Puts the question in the place of turn `index`. Later turns stay behind, in a conversation of their own.
function askAgain(question, index) {
  if (running) return;
  const { model, settings, turns } = conversation;
  const before = conversation;
  if (index < turns.length - 1) conversation = newConversation(model, settings);
  conversation.turns = turns.slice(0, index);
  showTurns();
  ask(question, () => {
    conversation = Object.assign(before, { turns });
    return question !== turns[index].question;
  });
}

// If nothing comes of it, `undo` is called, and says whether the question goes back to be sent again.
async function ask(question, undo = () => true) {
  const asked = Object.assign(conversation, { model: $("model").value });
  const turn = { question, text: "", thought: "", notes: [] };
  const view = showTurn(turn, asked.turns.length);
  asked.turns.push(turn);
  const controller = (running = new AbortController());
  $("send").textContent = "Stop";
  showProblem(null);
  try {
    await stream(requestFor(asked), turn, view, controller.signal);
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (!stopped) showProblem(error);
    turn.notes = [stopped ? "Stopped." : "Cut short."];
  }
  running = null;
  $("send").textContent = "Send";
  if (turn.text || turn.report) {
    view.end();
    if (!asked.isDeleted) keep(asked);
  } else if (asked === conversation) {
    asked.turns.pop();
    if (undo()) setMessage([question, $("message").value].filter(Boolean).join("\n"));
    showTurns();
  }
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

// A reload in mid-answer keeps what has come.
addEventListener("pagehide", () => {
  if (!running) return;
  conversation.turns.at(-1).notes = ["Cut short."];
  keep(conversation);
});
addEventListener("storage", showSaved);

const startOver = () => open(newConversation($("model").value, conversation.settings));
$("reset").addEventListener("click", startOver);
$("saved").addEventListener("change", () => {
  open(savedConversations().find(({ id }) => id === $("saved").value) ?? conversation);
});
$("delete").addEventListener("click", () => {
  if (!confirm("Delete this conversation?")) return;
  forget(Object.assign(conversation, { isDeleted: true }));
  startOver();
});

$("model").addEventListener("change", () => {
  conversation.model = $("model").value;
  if (!running) keep(conversation);
});
$("fields").addEventListener("submit", (event) => event.preventDefault());
$("fields").addEventListener("input", () => {
  conversation.settings = Object.fromEntries(new FormData($("fields")));
  if (!running) keep(conversation);
});

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  showModels();
});

open(conversation);
showModels();
