// Calling the server, with a key if it asks for one.

import { byId } from "./dom.js";

const KEY = `latentserve key for ${location.pathname}`;
let asking = null; // Requests that are refused together share one dialog.

function askForKey(wasRefused) {
  asking ??= new Promise((resolve) => {
    byId("key-problem").textContent = wasRefused ? "The server did not accept that key." : "";
    byId("login").showModal();
    byId("login").onclose = () => {
      sessionStorage.setItem(KEY, byId("key").value.trim());
      byId("key").value = "";
      asking = null;
      resolve();
    };
  });
  return asking;
}

async function request(path, { headers, timeout, ...options }) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    // A header holds bytes. With no key, a proxy's own Authorization is left alone.
    const credentials = key ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
    const signal = timeout ? AbortSignal.timeout(timeout) : options.signal;
    const response = await fetch(path, { ...options, signal, headers: { ...headers, ...credentials } }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`, { cause: body?.error });
    }
    if (key === sessionStorage.getItem(KEY)) await askForKey(Boolean(key));
  }
}

export async function get(path, headers) {
  return (await request(path, { headers, timeout: 15000 })).json();
}

/** Yields a stream's events. It throws an error event, and also if the stream ends early. */
export async function* events(path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message, { cause: event.error });
      yield event;
    }
  }
}
