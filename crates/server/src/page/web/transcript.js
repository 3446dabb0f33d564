// The messages on show. It scrolls with a growing answer until the user scrolls up or selects text.

import { thread } from "./conversation.js";
import { page } from "./dom.js";
import { messageView } from "./message.js";

const END_MARGIN_PIXELS = 4;

const { scroller, log } = page;
const views = new Map();
let follows = true;
let lastTop = 0;

export function showThread(chat, runningAnswer, actions) {
  const messages = thread(chat);
  const shown = new Set(messages.map(({ id }) => id));
  for (const [id, view] of views) {
    if (shown.has(id)) continue;
    view.node.remove();
    views.delete(id);
  }
  // Two threads differ from some message to their ends, so new views belong after those that stay.
  for (const message of messages) {
    if (!views.has(message.id)) {
      views.set(message.id, messageView(message.role, actions));
      log.append(views.get(message.id).node);
    }
    views.get(message.id).update(chat, message, runningAnswer);
  }
}

// Does nothing unless the answer is on show.
export function showProgress(chat, answer) {
  views.get(answer.id)?.update(chat, answer, answer);
}

export function focusVersionSwitch(message) {
  views.get(message.id).node.querySelector(".versions button:enabled")?.focus();
}

export function scrollToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  page.toEnd.hidden = true;
}

function isAtEnd() {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight <= END_MARGIN_PIXELS;
}

function noteScrolling() {
  if (scroller.scrollTop > lastTop && isAtEnd()) follows = true;
  if (scroller.scrollTop < lastTop && !isAtEnd()) follows = false;
  lastTop = scroller.scrollTop;
}

function follow() {
  // The event for a scroll may not have come yet.
  noteScrolling();
  const selection = getSelection();
  const isSelecting = !selection.isCollapsed && log.contains(selection.anchorNode);
  if (isSelecting && !isAtEnd()) follows = false;
  if (follows) scrollToEnd();
  page.toEnd.hidden = isAtEnd();
}

scroller.addEventListener("scroll", () => {
  noteScrolling();
  page.toEnd.hidden = isAtEnd();
});
// What the user opens should stay where it is.
log.addEventListener("click", (event) => {
  if (event.target.closest("summary") && !log.querySelector("article[aria-busy=true]")) follows = false;
});
page.toEnd.addEventListener("click", () => {
  getSelection().removeAllRanges();
  scrollToEnd();
  scroller.focus();
});
const sizes = new ResizeObserver(follow);
sizes.observe(log);
sizes.observe(scroller);
