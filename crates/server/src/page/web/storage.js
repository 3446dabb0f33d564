// What the browser keeps: chats in IndexedDB, and preferences in web storage. A chat's title and text are also kept in
// a summary, so that listing and searching read no images.

import { page } from "./dom.js";

const STORES = ["chats", "summaries"];
const otherTabs = new BroadcastChannel("packwise");
const listeners = [];
// Chats that the browser refused to keep. They last until the tab is closed.
const unsaved = new Map();
let database;
let lastWrite = Promise.resolve();

// `listener` gets the id of a chat that was saved or deleted, and whether another tab did it.
export function onChatsChanged(listener) {
  listeners.push(listener);
}
otherTabs.onmessage = ({ data: id }) => listeners.forEach((listener) => listener(id, true));

function changed(id) {
  otherTabs.postMessage(id);
  listeners.forEach((listener) => listener(id, false));
}

export function newId() {
  return [...crypto.getRandomValues(new Uint32Array(2))].map((number) => number.toString(36)).join("");
}

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open("packwise", 1);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
  return result(request);
}

async function transact(mode, work) {
  try {
    database ??= open();
    const transaction = (await database).transaction(STORES, mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [value] = await Promise.all([work(...STORES.map((name) => transaction.objectStore(name))), ended]);
    return value;
  } catch (error) {
    // The connection may be closed, as it is after the site's data is cleared.
    database = null;
    page.storageProblem.textContent =
      error?.name === "QuotaExceededError"
        ? "The browser's storage is full, so changes are not being saved. Delete or download some chats."
        : "The browser does not let this page store data, so chats last only until it is closed or reloaded.";
    throw error;
  }
}

function summary({ id, title, updatedAt, messages }) {
  return { id, title, updatedAt, text: messages.map((message) => message.content).join("\n") };
}

// The summaries, newest first.
export async function listChats() {
  const saved = await transact("readonly", (_, summaries) => result(summaries.getAll())).catch(() => []);
  const all = [...saved.filter(({ id }) => !unsaved.has(id)), ...[...unsaved.values()].map(summary)];
  return all.sort((a, b) => b.updatedAt - a.updatedAt);
}

export async function loadChat(id) {
  return unsaved.get(id) ?? transact("readonly", (chats) => result(chats.get(id))).catch(() => undefined);
}

// If another tab has changed the chat since this one read it, this tab's version is saved as a copy under a new id.
export function saveChat(chat) {
  return (lastWrite = lastWrite.then(() => write(chat)));
}

async function write(chat) {
  if (chat.isDeleted) return;
  unsaved.delete(chat.id);
  try {
    const saved = await transact("readwrite", async (chats, summaries) => {
      const stored = await result(chats.get(chat.id));
      const isStale = stored && stored.revision !== chat.revision;
      const changes = { revision: newId(), ...(isStale && { id: newId(), title: `${chat.title} (copy)` }) };
      chats.put({ ...chat, ...changes });
      summaries.put(summary({ ...chat, ...changes }));
      return changes;
    });
    Object.assign(chat, saved);
    if (!unsaved.size) page.storageProblem.textContent = "";
  } catch {
    unsaved.set(chat.id, chat);
  }
  changed(chat.id);
}

export async function deleteChat(chat) {
  chat.isDeleted = true;
  await lastWrite;
  unsaved.delete(chat.id);
  // `transact` has told the user of a failure.
  await transact("readwrite", (...stores) => stores.forEach((store) => store.delete(chat.id))).catch(() => {});
  changed(chat.id);
  [...unsaved.values()].forEach(saveChat);
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});

// A preference in "localStorage" or "sessionStorage". Where those are blocked, it lasts as long as the page.
export function preference(area, name) {
  const key = `packwise.${name}`;
  let unstored;
  return {
    get() {
      try {
        return unstored ?? JSON.parse(window[area].getItem(key));
      } catch {
        return null;
      }
    },
    set(value) {
      try {
        window[area].setItem(key, JSON.stringify(value));
        unstored = undefined;
      } catch {
        unstored = value;
      }
    },
  };
}
