// A chat is a tree of messages, so that editing and regenerating lose nothing. `leaf` is the last message on show.
//
// A message has `id`, `parent`, `role` and `content`. A question also has `images`, as data URLs. An answer has what
// `newAnswer` gives it.

import { newId } from "./storage.js";

const MAX_TITLE_CHARACTERS = 60;

export function newChat(settings) {
  return { id: newId(), revision: null, title: "", updatedAt: 0, settings, messages: [], leaf: null };
}

function add(chat, parent, fields) {
  const message = { id: newId(), parent, ...fields };
  chat.messages.push(message);
  chat.leaf = message.id;
  chat.updatedAt = Date.now();
  return message;
}

export function newQuestion(chat, parent, content, images) {
  chat.title ||= [...content.trim().replace(/\s+/g, " ")].slice(0, MAX_TITLE_CHARACTERS).join("") || "Image";
  return add(chat, parent, { role: "user", content, images });
}

export function newAnswer(chat, question, model) {
  // An attempt that gave nothing is no version to go back to, unless the chat went on from it.
  const isEmpty = (message) => !message.content && !message.reasoning && !children(chat, message.id).length;
  chat.messages = chat.messages.filter((message) => message.parent !== question || !isEmpty(message));
  return add(chat, question, {
    role: "assistant",
    model,
    content: "",
    reasoning: "",
    // Then "done", "length", "stopped", "failed", or "refused" if the question itself is at fault.
    state: "unfinished",
    problem: "",
    tokens: 0,
    tokensPerSecond: 0,
    // What the model was not given.
    droppedMessages: 0,
    droppedImages: 0,
  });
}

function children(chat, id) {
  return chat.messages.filter((message) => message.parent === id);
}

// The messages from the first to `last`.
export function thread(chat, last = chat.leaf) {
  const byId = new Map(chat.messages.map((message) => [message.id, message]));
  const messages = [];
  for (let message = byId.get(last); message; message = byId.get(message.parent)) messages.push(message);
  return messages.reverse();
}

export function versions(chat, message) {
  return children(chat, message.parent);
}

// Shows this version of a message, and the newest of what followed it.
export function chooseVersion(chat, version) {
  for (let message = version; message; message = children(chat, message.id).at(-1)) chat.leaf = message.id;
}

export function toMarkdown(chat) {
  const sections = thread(chat).map(({ role, model, content, images = [] }) => {
    const pictures = images.map((url) => `![](${url})`);
    return [`## ${role === "user" ? "You" : model}`, ...pictures, content].join("\n\n");
  });
  const system = chat.settings.system ? [`## System prompt\n\n${chat.settings.system}`] : [];
  return `${[`# ${chat.title}`, ...system, ...sections].join("\n\n")}\n`;
}
