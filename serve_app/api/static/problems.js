// What the alert shows. Each problem is filed under its cause, and goes when that does.
import { $ } from "./dom.js";

const problems = new Map();
const FIELDS = { temperature: "Temperature", max_tokens: "Most tokens", prediction: "Prediction", messages: "The chat", model: "Model" };

export function setProblem(cause, message = "") {
  if (message) problems.set(cause, message);
  else problems.delete(cause);
  const text = [...problems.values()].join("\n");
  if ($("error").textContent !== text) $("error").textContent = text;
}

export function reportRefusal(refusal) {
  if (refusal.status === 0) {
    setProblem("connection", "The server cannot be reached.");
  } else if (refusal.status === 401) {
    $("key").hidden = false;
    setProblem("key", $("key").value ? "The server does not accept this API key." : "This server needs an API key.");
  } else {
    setProblem("request", inOurWords(refusal));
  }
}

function inOurWords({ message, param, code }) {
  if (code === "context_length_exceeded" && param !== "prediction") {
    const context = `the model's context of ${/length is (\d+)/.exec(message)?.[1]} tokens`;
    if (param === "max_tokens") return `The chat and Most tokens together pass ${context}. Lower Most tokens, or start a new chat.`;
    return `The chat is too long for ${context}. Shorten the message or the system prompt, or start a new chat.`;
  }
  if (message.includes("reads only text")) return "This model reads only text. Remove the images.";
  return param in FIELDS ? message.replace(/^\S+: /, `${FIELDS[param]}: `) : message;
}
