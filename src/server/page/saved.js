// Conversations in the browser's own storage, each under its own key, so that tabs spare each other's.
// One is {version, id, changed, model, settings, turns}; a turn is {question, text, thought, notes, report}.

const VERSION = 1;
const PREFIX = "pd-engine conversation ";

const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

export const newConversation = (model, settings) => ({ version: VERSION, id: newId(), model, settings, turns: [] });

// What is damaged, or of a later version, is left where it is.
function read(name) {
  try {
    const found = JSON.parse(localStorage.getItem(name));
    const isWhole = found.turns.every((turn) => typeof turn.question === "string" && typeof turn.text === "string");
    return found.version === VERSION && isWhole && found.turns.length > 0 && found.settings ? found : null;
  } catch {
    return null;
  }
}

// The latest first.
export function savedConversations() {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(PREFIX));
    return names.map(read).filter(Boolean).sort((a, b) => b.changed - a.changed);
  } catch {
    return [];
  }
}

// If another tab has gone on with the same conversation, this one becomes a copy.
export function save(conversation) {
  const stored = read(PREFIX + conversation.id);
  if (stored && stored.changed !== conversation.changed) conversation.id = newId();
  const changed = Math.max(Date.now(), (conversation.changed ?? 0) + 1);
  try {
    localStorage.setItem(PREFIX + conversation.id, JSON.stringify({ ...conversation, changed }));
    conversation.changed = changed;
  } catch {
    throw new Error("The browser has no room to keep this conversation; delete older ones.");
  }
}

export function forget(conversation) {
  try {
    localStorage.removeItem(PREFIX + conversation.id);
  } catch {}
}

// Each tab has its own. A new tab starts with the latest.
export function openConversation() {
  try {
    const id = sessionStorage.getItem("open");
    return id ? read(PREFIX + id) : savedConversations()[0];
  } catch {
    return null;
  }
}

export function markOpen(conversation) {
  try {
    sessionStorage.setItem("open", conversation.id);
  } catch {}
}
