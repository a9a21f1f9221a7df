// The chat, kept in IndexedDB since images would soon fill localStorage. Other tabs are told of each change.
import { setProblem } from "./problems.js";

const tabs = new BroadcastChannel("outrider");
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("outrider", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, act) {
  const transaction = (await database).transaction("chats", mode);
  const request = act(transaction.objectStore("chats"));
  transaction.commit();
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export function loadChat() {
  return transact("readonly", (chats) => chats.get("current")).catch(() => undefined);
}

export async function saveChat(chat) {
  try {
    await transact("readwrite", (chats) => chats.put(chat, "current"));
    setProblem("storage");
    tabs.postMessage("saved");
  } catch {
    setProblem("storage", "This browser cannot keep the chat, so a reload would lose it.");
  }
}

export function whenSavedElsewhere(listener) {
  tabs.onmessage = listener;
}
