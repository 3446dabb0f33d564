// The list of saved chats, and the dialog that renames, downloads or deletes one.

import { toMarkdown } from "./conversation.js";
import { element, iconButton, page } from "./dom.js";
import { listChats } from "./storage.js";

const narrow = matchMedia("(max-width: 48rem)");
let summaries = [];
let currentId = null;
let onOptions;
let drawn = "";

// `listener` gets the id of the chat whose options are wanted.
export function onChatOptions(listener) {
  onOptions = listener;
}

export async function refreshList() {
  summaries = await listChats();
  draw();
}

export function markCurrent(id) {
  currentId = id;
  draw();
}

function draw() {
  const query = page.search.value.trim().toLowerCase();
  const found = summaries.filter(({ title, text }) => !query || `${title}\n${text}`.toLowerCase().includes(query));
  page.noChats.textContent = found.length ? "" : query ? "No chat has that text." : "No saved chats yet.";
  // A streaming answer is saved every second, which must not take the focus or a click from the list.
  const wanted = JSON.stringify(found.map(({ id, title }) => [id, title]));
  if (wanted !== drawn) page.chats.replaceChildren(...found.map(item));
  drawn = wanted;
  for (const link of page.chats.querySelectorAll("a")) link.ariaCurrent = link.hash === `#${currentId}` ? "page" : null;
}

function item({ id, title }) {
  const link = element("a", { href: `#${id}`, title, dir: "auto", onclick: () => setDrawer(false) }, title);
  return element("li", {}, link, iconButton("more", `Options for ${title}`, () => onOptions(id)));
}

export function showOptions(chat, { rename, remove }) {
  page.chatTitle.value = chat.title;
  page.chatOptionsForm.onsubmit = () => rename(page.chatTitle.value.trim());
  page.downloadChat.onclick = () => download(chat);
  page.deleteChat.onclick = () => {
    if (!confirm(`Delete "${chat.title}"? This cannot be undone.`)) return;
    page.chatOptions.close();
    remove();
  };
  page.chatOptions.showModal();
}

function download(chat) {
  const href = URL.createObjectURL(new Blob([toMarkdown(chat)], { type: "text/markdown" }));
  element("a", { href, download: `${chat.title}.md` }).click();
  URL.revokeObjectURL(href);
}

// On a narrow screen the list slides over the chat.
function setDrawer(isOpen) {
  const wasOpen = page.main.inert;
  document.body.classList.toggle("drawer-open", isOpen);
  page.menu.ariaExpanded = page.main.inert = isOpen;
  if (isOpen) (page.chats.querySelector("a") ?? page.search).focus();
  else if (wasOpen) page.menu.focus();
}

page.search.addEventListener("input", draw);
page.menu.addEventListener("click", () => setDrawer(true));
page.shade.addEventListener("click", () => setDrawer(false));
narrow.addEventListener("change", () => setDrawer(false));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !page.chatOptions.open) setDrawer(false);
});
