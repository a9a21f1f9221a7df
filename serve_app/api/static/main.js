// What the buttons do.
import { Refusal } from "./api.js";
import { fill, isOpen, messagesOf, newChat, newRun, settle } from "./conversation.js";
import { $, make } from "./dom.js";
import { readImage } from "./images.js";
import { reportRefusal, setProblem } from "./problems.js";
import { watchServer } from "./server_status.js";
import { readSettings, restoreSettings } from "./settings.js";
import { loadChat, saveChat, whenSavedElsewhere } from "./storage.js";
import { drawTurns, follow, questionView } from "./transcript.js";

const SAVE_PERIOD_MS = 500;
let chat = newChat();
let running = null;
let frame = 0;
let savedAt = 0;

const random = () => crypto.getRandomValues(new Uint32Array(1))[0];

function setMessage({ text, images }) {
  $("message").value = text;
  $("message").dispatchEvent(new Event("input"));
  chat.attached = images;
}

function takeMessage() {
  const question = { text: $("message").value, images: chat.attached };
  if (!question.text.trim() && !question.images.length) return null;
  setMessage({ text: "", images: [] });
  return question;
}

// Into the box, unless something new has been typed there.
function giveBack(question) {
  if ($("message").value.trim() || chat.attached.length) chat.unsent.push(question);
  else setMessage(question);
}

function unsentView(question) {
  const button = (name, act) => make("button", { className: "small", onclick: () => change(act) }, name);
  const remove = () => chat.unsent.splice(chat.unsent.indexOf(question), 1);
  const edit = () => {
    remove();
    const typed = takeMessage();
    if (typed) chat.unsent.push(typed);
    setMessage(question);
  };
  const view = questionView(question);
  view.append(make("div", { className: "note" }, "Not sent ", button("Edit", edit), " ", button("Discard", remove)));
  return view;
}

function attachmentView(src, index) {
  const onclick = () => change(() => chat.attached.splice(index, 1));
  return make("button", { onclick, ariaLabel: `Remove image ${index + 1}` }, make("img", { src, alt: "" }), "×");
}

function draw() {
  for (const id of ["send", "compare", "clear"]) $(id).disabled = Boolean(running);
  $("stop").disabled = !running;
  $("shown-system").hidden = !$("system").value.trim();
  $("shown-system").textContent = `System prompt: ${$("system").value}`;
  $("unsent").replaceChildren(...chat.unsent.map(unsentView));
  $("attachments").replaceChildren(...chat.attached.map(attachmentView));
  drawReply();
}

function drawReply() {
  const run = chat.turns.at(-1)?.runs.findLast(({ tokens }) => tokens);
  $("speed").value = run ? run.speed.toFixed(1) : "–";
  $("stride").value = run ? (run.tokens / Math.max(1, run.steps)).toFixed(2) : "–";
  drawTurns(chat.turns);
}

function save() {
  savedAt = performance.now();
  return saveChat(chat);
}

// An edit by the user, which may well be the cure for the last refusal.
function change(edit) {
  edit();
  setProblem("request");
  draw();
  save();
}

function onReplyGrowing() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(drawReply);
  if (performance.now() - savedAt > SAVE_PERIOD_MS) save();
}

// With nothing in the box, Compare answers the last question again.
function beginTurn(isComparison) {
  const runs = isComparison ? [newRun(), newRun()] : [newRun()];
  const question = takeMessage();
  const last = chat.turns.at(-1);
  if (question) chat.turns.push({ question, runs });
  else if (isComparison && last) Object.assign(last, { runs, earlier: last.runs });
  else return null;
  return runs;
}

async function ask(isComparison) {
  const settings = !running && readSettings();
  if (!settings) return;
  const runs = beginTurn(isComparison);
  setProblem("request", runs ? "" : "Write a message first.");
  if (!runs) return;
  running = new AbortController();
  $("show-settings").ariaExpanded = "false";
  draw();
  follow();
  save();

  const body = { ...settings, messages: messagesOf(chat.turns, $("system").value) };
  const seed = random();
  let failure = null;
  try {
    for (const [index, run] of runs.entries()) {
      // Under one salt, the second run would replay the first.
      const own = isComparison ? { seed, speculation: index > 0, cache_salt: `${random()}-${random()}` } : {};
      await fill(run, { ...body, ...own }, running.signal, onReplyGrowing);
    }
  } catch (error) {
    if (!running.signal.aborted) failure = error instanceof Refusal ? error : new Refusal(500, error);
  }
  const unanswered = settle(chat, failure ? "failed" : "stopped");
  if (unanswered) giveBack(unanswered);
  if (failure) reportRefusal(failure);
  await save();
  running = null;
  draw();
}

async function attach(files) {
  for (const file of files) {
    try {
      const url = await readImage(file, [...chat.turns.flatMap((turn) => turn.question.images), ...chat.attached]);
      change(() => chat.attached.push(url));
    } catch (error) {
      setProblem("request", error.message);
      return;
    }
  }
}

function attachFrom(event, transfer) {
  if (!transfer.files.length || transfer.getData("text/plain")) return; // a spreadsheet's cells also come as a picture
  event.preventDefault();
  attach([...transfer.files]);
}

// A reply that was growing when it was saved, here or in another tab, stands as it was then.
async function restoreChat({ isOwn }) {
  const saved = await loadChat();
  if (running || !saved) return;
  chat = saved;
  const wasOpen = chat.turns.at(-1)?.runs.some(isOpen);
  const unanswered = settle(chat, "stopped");
  if (unanswered && isOwn) giveBack(unanswered);
  if (wasOpen && isOwn) save();
  draw();
}

restoreSettings();
await restoreChat({ isOwn: true });
whenSavedElsewhere(() => restoreChat({ isOwn: false }));
watchServer();
draw();

$("send").onclick = () => ask(false);
$("compare").onclick = () => ask(true);
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => change(() => (chat = { ...newChat(), attached: chat.attached }));
$("show-settings").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
$("system").addEventListener("input", draw);
$("attach").onclick = () => $("files").click();
$("files").onchange = async ({ target }) => {
  await attach([...target.files]);
  target.value = "";
};
$("message").onpaste = (event) => attachFrom(event, event.clipboardData);
$("message").ondrop = (event) => attachFrom(event, event.dataTransfer);
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(false);
};
document.body.dataset.ready = "";
