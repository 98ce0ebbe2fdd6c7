// Requests to the server that sent the page, with its key if it wants one.

import { byId } from "./dom.js";

/** @type {Promise<void> | null} */
let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    const wrong = sessionStorage.getItem("key") !== null;
    byId("key-question").textContent = wrong ? "That key is wrong. API key:" : "This server needs its API key:";
    dialog.onclose = () => {
      // A header carries bytes, so the key goes as those of its UTF-8.
      const bytes = new TextEncoder().encode(byId("key").value.trim());
      if (bytes.length > 0) sessionStorage.setItem("key", String.fromCharCode(...bytes));
      byId("key").value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

/**
 * Throws the server's message unless it succeeds.
 * @param {string} path Relative, so that it works under --root-path.
 * @param {RequestInit} [options]
 * @returns {Promise<Response>}
 */
export async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    await askForKey();
  }
}

/**
 * Yields the chunks of a streamed chat completion.
 * @param {object} body
 * @param {AbortSignal} signal
 */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
