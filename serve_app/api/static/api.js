// The server's API. Paths are relative, so that the page works under a proxy's prefix.
import { $ } from "./dom.js";

export class Refusal extends Error {
  // A status of 0 means that the connection failed.
  constructor(status, { message = `The server answered ${status}.`, param = null, code = null } = {}) {
    super(message);
    Object.assign(this, { status, param, code });
  }
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Refusal(401); // no header can hold it
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(path, { headers, ...options }).catch(disconnected);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Refusal(response.status, refusal?.error);
}

function disconnected(error) {
  throw error?.name === "AbortError" ? error : new Refusal(0);
}

export async function get(path) {
  return (await call(path)).json().catch(disconnected);
}

export async function* streamChat(body, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(disconnected);
    if (done) disconnected();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Refusal(500, event.error);
      yield event.choices[0];
    }
  }
}
