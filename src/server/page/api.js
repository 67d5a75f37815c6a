// Requests to the server. The API key lasts as long as the tab, where the browser allows storage at all.

let key = "";
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {}

export function setKey(text) {
  key = text;
  try {
    sessionStorage.setItem("key", key);
  } catch {}
}

// Throws an Error for people to read, with the status if the server gave one.
export async function call(path, options = {}) {
  // A header holds bytes, and a key may be any text.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${bytes}` };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  let message = body?.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401) message = key ? "That API key is wrong." : "This server needs its API key.";
  throw Object.assign(new Error(message), { status: response.status });
}

export async function* chunksOf(response) {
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
