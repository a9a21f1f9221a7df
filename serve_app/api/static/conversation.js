// The chat as plain data. Both the screen and the request are made from it, so the two cannot differ.
//   chat:     { turns, unsent: [question], attached: [data URL] }
//   turn:     { question: { text, images }, runs: [run], earlier }; Compare has two runs, and `earlier` what it replaces
//   run:      one reply; `raw` is the text of its tokens, and `marks` has [end in raw, source] for each stretch of them
import { streamChat } from "./api.js";

export const newChat = () => ({ turns: [], unsent: [], attached: [] });
export const newRun = () => ({ state: "queued", content: "", reasoning: "", raw: "", marks: [], tokens: 0, steps: 0, speed: 0, seconds: 0 });
export const isOpen = (run) => ["queued", "waiting", "streaming"].includes(run.state);
export const isWhole = (run) => ["stop", "length"].includes(run.state);

// Of a turn's runs, the one that the conversation goes on from.
export function keptRun({ runs }) {
  return runs.findLast(isWhole) ?? runs.reduce((longest, run) => (run.tokens > longest.tokens ? run : longest));
}

// Up to the last question.
export function messagesOf(turns, systemPrompt) {
  const messages = turns.flatMap((turn) => {
    const { text, images } = turn.question;
    const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
    const { content, reasoning } = keptRun(turn);
    return [
      { role: "user", content: images.length ? parts : text },
      { role: "assistant", content, ...(reasoning && { reasoning }) },
    ];
  });
  return [...(systemPrompt.trim() ? [{ role: "system", content: systemPrompt }] : []), ...messages.slice(0, -1)];
}

export async function fill(run, body, signal, onChange) {
  const decoder = new TextDecoder();
  const start = performance.now();
  let first = null;
  run.state = "waiting";
  onChange();
  for await (const choice of streamChat({ ...body, stream: true, return_token_sources: true }, signal)) {
    const now = performance.now();
    for (const { bytes, source } of choice.token_sources) {
      run.raw += decoder.decode(new Uint8Array(bytes), { stream: true });
      if (run.marks.at(-1)?.[1] === source) run.marks.pop();
      run.marks.push([run.raw.length, source]);
      run.tokens += 1;
      run.steps += source === "target"; // every step ends with one token of the model's own
    }
    run.content += choice.delta.content ?? "";
    run.reasoning += choice.delta.reasoning ?? "";
    run.state = choice.finish_reason ?? "streaming";
    run.seconds = (now - start) / 1000;
    first ??= { tokens: run.tokens, at: now };
    run.speed = now - first.at > 20 ? (1000 * (run.tokens - first.tokens)) / (now - first.at) : run.tokens / run.seconds;
    onChange();
  }
}

// Ends the last turn's open runs. A question that got nothing leaves the chat, and is returned.
export function settle(chat, state) {
  const turn = chat.turns.at(-1);
  if (!turn) return null;
  for (const run of turn.runs.filter(isOpen)) run.state = state;
  const { earlier } = turn;
  delete turn.earlier;
  if (turn.runs.some((run) => run.tokens || isWhole(run))) return null;
  if (!earlier) return chat.turns.pop().question;
  turn.runs = earlier;
  return null;
}
