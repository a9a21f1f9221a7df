// Draws the chat, and keeps the end of a growing reply in view unless the reader has scrolled away.
import { isOpen, isWhole, keptRun } from "./conversation.js";
import { $, copyButton, make, patch } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "Cut off at the limit of Most tokens.", stopped: "Stopped before the end.", failed: "Cut off by an error." };
const NEAR_END = 40; // pixels
const MEANINGS = Object.fromEntries([...$("legend").querySelectorAll("[class]")].map((item) => [item.className, item]));
const views = new WeakMap(); // by a turn's runs
let following = true;
let lastTop = 0;

$("chat").addEventListener("scroll", noteScrolling);
new ResizeObserver(keepUp).observe($("chat"));
$("chat").addEventListener("load", keepUp, true); // of an image

// Only the reader scrolls up; a reply that grows only moves the end away.
function noteScrolling() {
  const { scrollTop, clientHeight, scrollHeight } = $("chat");
  if (scrollHeight - scrollTop - clientHeight < NEAR_END) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
}

function keepUp() {
  if (following) $("chat").scrollTop = $("chat").scrollHeight;
  lastTop = $("chat").scrollTop;
}

export function follow() {
  following = true;
  keepUp();
}

export function drawTurns(turns) {
  noteScrolling();
  const shown = turns.map((turn) => views.get(turn.runs) ?? turnView(turn));
  if (shown.length !== $("turns").children.length || shown.some(({ element }) => !element.isConnected)) {
    $("turns").replaceChildren(...shown.map(({ element }) => element));
  }
  shown.at(-1)?.update();
  $("welcome").hidden = turns.length > 0;
  keepUp();
}

export function questionView({ text, images }) {
  return make("div", { className: "user text" }, images.map((src) => make("img", { src, alt: "Attached image" })), text);
}

function turnView(turn) {
  const isPair = turn.runs.length > 1;
  const sides = turn.runs.map((run, index) => runView(run, isPair ? `Speculation ${index ? "on" : "off"}` : ""));
  const verdict = make("div", { className: "verdict", hidden: true });
  const reply = make("div", { className: isPair ? "pair" : "" }, sides.map(({ element }) => element), isPair ? verdict : []);
  const update = () => {
    for (const side of sides) side.update();
    verdict.hidden = turn.runs.some(isOpen);
    if (isPair) verdict.textContent = verdictOf(turn);
  };
  update();
  views.set(turn.runs, { element: make("div", {}, questionView(turn.question), reply), update });
  return views.get(turn.runs);
}

function verdictOf(turn) {
  const [off, on] = turn.runs;
  const kept = `The chat goes on from the reply with speculation ${keptRun(turn) === on ? "on" : "off"}.`;
  if (!isWhole(off) || !isWhole(on)) return `The comparison did not finish. ${kept}`;
  const speed = `With speculation it ran at ${(off.seconds / on.seconds).toFixed(2)} times the speed.`;
  return off.raw === on.raw ? `The texts match. ${speed}` : `The texts differ. ${speed} ${kept}`;
}

function runView(run, title) {
  const heading = make("h2", { hidden: !title });
  const summary = make("summary");
  const thoughts = make("div", { className: "text" });
  const reasoning = make("details", {}, summary, thoughts);
  const answer = make("div", { className: "markdown reply" });
  const waiting = make("div", { className: "note waiting", role: "status" });
  const ending = make("span", { className: "note ending" });
  const figures = make("span", { className: "note" });
  const footer = make("footer", {}, copyButton(() => run.content), ending, figures);
  let drawn = null;

  function update() {
    const version = `${run.state} ${run.tokens}`;
    if (version === drawn) return;
    drawn = version;
    const reasoningAt = run.raw.indexOf(run.reasoning);
    const contentAt = run.raw.indexOf(run.content, reasoningAt + run.reasoning.length);
    heading.textContent = isWhole(run) ? `${title}: ${run.seconds.toFixed(2)} s` : title;
    reasoning.hidden = !run.reasoning;
    summary.textContent = isOpen(run) && !run.content ? `Reasoning … ${run.tokens} tokens` : "Reasoning";
    patch(thoughts, painter(run.reasoning, reasoningAt, run.marks)(0, run.reasoning.length));
    patch(answer, renderMarkdown(run.content, painter(run.content, contentAt, run.marks)));
    waiting.hidden = !isOpen(run) || Boolean(run.content || run.reasoning);
    waiting.textContent = run.state === "queued" ? "Next …" : "Waiting for the first words …";
    footer.hidden = isOpen(run);
    ending.textContent = ENDINGS[run.state] ?? (run.content ? "" : "The reply is empty.");
    figures.textContent = run.tokens ? `${run.tokens} tokens, ${run.speed.toFixed(1)} a second` : "";
  }

  return { element: make("div", { className: "side" }, heading, reasoning, answer, waiting, footer), update };
}

// `text` begins at `offset` in the text of the tokens, which also has the markers around reasoning.
function painter(text, offset, marks) {
  return (start, end) => {
    const spans = [];
    let index = offset < 0 ? marks.length : firstMarkAfter(marks, offset + start);
    for (let from = start; from < end; index += 1) {
      const [markEnd, source] = marks[index] ?? [Infinity, "target"];
      const to = Math.min(end, markEnd - offset);
      const meaning = MEANINGS[source];
      if (meaning) meaning.hidden = false;
      spans.push(make("span", meaning ? { className: source, title: meaning.textContent } : {}, text.slice(from, to)));
      from = to;
    }
    return spans;
  };
}

function firstMarkAfter(marks, position) {
  let [low, high] = [0, marks.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (marks[middle][0] > position) high = middle;
    else low = middle + 1;
  }
  return low;
}
