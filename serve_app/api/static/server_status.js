// Follows the server's models and replicas while the page is in view.
import { get } from "./api.js";
import { $, make } from "./dom.js";
import { reportRefusal, setProblem } from "./problems.js";
import { offerModels } from "./settings.js";

const PERIOD_MS = 1000;
let isConnected = false;
let refusedKey = null; // asking again with it would only fill the server's log
let plainKey = null; // one that is not an admin's

function replicaView({ id, role, state, running, waiting, kv_blocks_used: used, kv_blocks_total: total }) {
  const load = `${running} running, ${waiting} waiting, ${used} of ${total} KV blocks`;
  return make("div", {}, make("div", {}, `${id} · ${role} · ${state}`), make("small", {}, load), make("meter", { max: total, value: used }));
}

function say(text) {
  $("replicas").replaceChildren(make("small", {}, text));
}

async function refresh(key) {
  if (!isConnected) offerModels((await get("v1/models")).data);
  isConnected = true;
  setProblem("key");
  if (key === plainKey) {
    await get("health");
  } else {
    const { replicas } = await get("worker_status");
    if (replicas.length) $("replicas").replaceChildren(...replicas.map(replicaView));
    else say("None runs. A request starts one.");
  }
  setProblem("connection");
}

export async function watchServer() {
  const key = $("key").value;
  try {
    if (key !== refusedKey && !document.hidden) await refresh(key);
  } catch (refusal) {
    if (refusal.status === 403) {
      plainKey = key;
      $("key").hidden = false;
      say("Only the admin key shows them.");
    } else {
      isConnected = false;
      if (refusal.status === 401) refusedKey = key;
      if ([0, 401].includes(refusal.status)) reportRefusal(refusal);
      say("Unknown.");
    }
  }
  if (key !== $("key").value || isConnected) refusedKey = null;
  setTimeout(watchServer, PERIOD_MS);
}
