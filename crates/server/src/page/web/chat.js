// The chat page's entry point: which chat is open, and what the user can do with it. The URL's fragment is its id.

import { fillAnswer } from "./answer.js";
import { onSubmit } from "./composer.js";
import { chooseModel, chosenModel, connect } from "./connection.js";
import { chooseVersion, newAnswer, newChat, newQuestion, thread } from "./conversation.js";
import { announce, hasTouchKeyboard, notify, page } from "./dom.js";
import { editSettings, settingsForNewChat, showWhetherSet } from "./settings.js";
import { markCurrent, onChatOptions, refreshList, showOptions } from "./sidebar.js";
import { deleteChat, loadChat, onChatsChanged, saveChat } from "./storage.js";
import { focusVersionSwitch, scrollToEnd, showProgress, showThread } from "./transcript.js";

// For each chat that is being answered, the answer and its AbortController. It goes on while another chat is open.
const running = new Map();
let chat = newChat(settingsForNewChat());

const actions = {
  edit: (question, text) => ask(question.parent, text, question.images),
  regenerate(answer) {
    if (canAsk()) respond(chat, answer.parent);
  },
  choose(version) {
    chooseVersion(chat, version);
    draw();
    focusVersionSwitch(version);
    saveChat(chat);
  },
};

function draw() {
  const answer = running.get(chat)?.answer;
  showThread(chat, answer, actions);
  showWhetherSet(chat.settings);
  markCurrent(chat.id);
  if (!answer && document.activeElement === page.stop) focusMessageBox();
  page.stop.hidden = !answer;
  page.send.disabled = Boolean(answer);
  document.title = chat.title ? `${chat.title} · packwise` : "packwise";
}

// On a phone that would bring up the keyboard, over the answer.
function focusMessageBox() {
  if (!hasTouchKeyboard()) page.text.focus();
}

function canAsk() {
  if (running.has(chat)) {
    notify("Wait for the answer, or stop it.");
    return false;
  }
  if (!chosenModel()) {
    notify("There is no model to ask yet.");
    connect();
    return false;
  }
  return true;
}

function ask(parent, text, images) {
  if (!canAsk()) return false;
  respond(chat, newQuestion(chat, parent, text, images).id);
  return true;
}

async function respond(asked, question) {
  const [model, controller] = [chosenModel(), new AbortController()];
  const answer = newAnswer(asked, question, model.name);
  running.set(asked, { answer, controller });
  history.replaceState(null, "", `#${asked.id}`);
  notify("");
  announce("Waiting for the answer.");
  draw();
  scrollToEnd();
  focusMessageBox();
  saveChat(asked);
  await fillAnswer(asked, answer, model, controller.signal, () => showProgress(asked, answer));
  await saveChat(asked);
  running.delete(asked);
  if (answer.state === "done") document.dispatchEvent(new Event("reachable"));
  if (asked !== chat) return;
  notify("");
  announce(answer.problem || (answer.state === "stopped" ? "Stopped." : answer.content));
  draw();
}

async function find(id) {
  return [...running.keys()].find((other) => other.id === id) ?? loadChat(id);
}

function chooseChatsModel() {
  chooseModel(thread(chat).at(-1)?.model ?? page.model.value);
}

async function openFromUrl() {
  const id = location.hash.slice(1);
  const found = id ? await find(id) : undefined;
  if (id !== location.hash.slice(1)) return;
  open(found);
  if (id && !found) notify("That chat is not saved in this browser.");
}

function open(saved) {
  chat = saved ?? newChat(settingsForNewChat());
  notify("");
  chooseChatsModel();
  draw();
  scrollToEnd();
}

function openNewChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  open();
  focusMessageBox();
}

async function takeOtherTabsChange() {
  const shown = chat;
  const changed = await loadChat(shown.id);
  if (shown !== chat || running.has(chat)) return;
  if (changed) {
    chat = changed;
    draw();
  } else {
    openNewChat();
    notify("The chat was deleted in another tab.");
  }
}

onChatsChanged((id, isFromOtherTab) => {
  refreshList();
  if (id !== chat.id) return;
  if (isFromOtherTab) {
    takeOtherTabsChange();
  } else if (!chat.isDeleted) {
    // Saving may have given it a new id.
    history.replaceState(null, "", `#${id}`);
    markCurrent(id);
  }
});

onChatOptions(async (id) => {
  const current = async () => (id === chat.id ? chat : find(id));
  const listed = await current();
  if (!listed) return;
  showOptions(listed, {
    async rename(title) {
      await saveChat(Object.assign((await current()) ?? listed, { title }));
      draw();
    },
    remove() {
      running.get(listed)?.controller.abort();
      deleteChat(listed);
      if (id === chat.id) openNewChat();
    },
  });
});

onSubmit((text, images) => ask(chat.leaf, text, images));
page.stop.addEventListener("click", () => running.get(chat)?.controller.abort());
page.newChat.addEventListener("click", openNewChat);
page.openSettings.addEventListener("click", () => {
  editSettings(chat.settings, (settings) => {
    chat.settings = settings;
    if (chat.messages.length) saveChat(chat);
    draw();
  });
});
for (const button of document.querySelectorAll("[data-closes]")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}

// The second click of a double click would repeat the first, or land on whatever has taken the button's place.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(.versions button)")) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreRepeatedClick, { capture: true });
document.addEventListener("visibilitychange", () => running.forEach((_, answered) => saveChat(answered)));
addEventListener("hashchange", openFromUrl);

refreshList();
await Promise.all([openFromUrl(), connect()]);
chooseChatsModel();
