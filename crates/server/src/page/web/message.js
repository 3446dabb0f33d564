// The view of one message. `actions` has `edit`, `regenerate` and `choose`, which each take a message.

import { versions } from "./conversation.js";
import { behaveAsMessageBox, copyButton, element, fitHeight, iconButton, plural } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const UNFINISHED = "This answer is not complete: the page was closed, or another tab is still receiving it.";

// Returns the message's `node`, and `update(chat, message, runningAnswer)`.
export function messageView(role, actions) {
  return role === "user" ? questionView(actions) : answerView(actions);
}

// Setting the same text again would still end a selection in it, and be read out again.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function versionSwitch(actions) {
  const [previous, next] = [iconButton("previous", "Previous version"), iconButton("next", "Next version")];
  const position = element("span");
  const node = element("span", { className: "versions" }, previous, position, next);
  function update(chat, message, isBusy) {
    const all = versions(chat, message);
    const index = all.indexOf(message);
    node.hidden = all.length < 2;
    setText(position, `${index + 1}/${all.length}`);
    for (const [button, version] of [[previous, all[index - 1]], [next, all[index + 1]]]) {
      button.disabled = isBusy || !version;
      button.onclick = () => actions.choose(version);
    }
  }
  return { node, update };
}

function questionView(actions) {
  let question;
  const images = element("ul", { className: "images" });
  const text = element("div", { className: "bubble", dir: "auto" });
  const switcher = versionSwitch(actions);
  const edit = iconButton("edit", "Edit", () => {
    const editor = editorForm(question, actions, () => {
      editor.replaceWith(text, footer);
      edit.focus();
    });
    footer.remove();
    text.replaceWith(editor);
    editor.elements[0].focus();
    fitHeight(editor.elements[0]);
  });
  const footer = element("footer", {}, switcher.node, copyButton("Copy question", () => question.content), edit);

  function update(chat, message, runningAnswer) {
    const picture = (src) => element("li", {}, element("img", { src, alt: "Attached image" }));
    if (!question) images.append(...message.images.map(picture));
    question = message;
    setText(text, message.content);
    switcher.update(chat, message, Boolean(runningAnswer));
    edit.disabled = Boolean(runningAnswer);
  }
  return { node: element("article", { className: "user", ariaLabel: "You" }, images, text, footer), update };
}

function editorForm(question, actions, close) {
  const field = element("textarea", { value: question.content, ariaLabel: "Edited message", dir: "auto" });
  const cancel = element("button", { type: "button", onclick: close }, "Cancel");
  const buttons = element("div", { className: "row" }, cancel, element("button", { className: "primary" }, "Send edit"));
  behaveAsMessageBox(field);
  function onsubmit(event) {
    event.preventDefault();
    if (field.value.trim() || question.images.length) actions.edit(question, field.value);
  }
  function onkeydown(event) {
    if (event.key === "Escape" && !event.isComposing) close();
  }
  return element("form", { className: "editor", onsubmit, onkeydown }, field, buttons);
}

function answerView(actions) {
  let answer;
  const [reasoning, content] = [new MarkdownView(), new MarkdownView()];
  const leftOut = element("p", { className: "left-out quiet" });
  const thinking = element("details", {}, element("summary", {}, "Thinking"), reasoning.node);
  const problemText = element("span");
  const retry = element("button", { onclick: () => actions.regenerate(answer) }, "Retry");
  const problem = element("div", { className: "problem" }, problemText, retry);
  const switcher = versionSwitch(actions);
  const copy = copyButton("Copy answer", () => answer.content);
  const regenerate = iconButton("again", "Regenerate", () => actions.regenerate(answer));
  const [model, status] = [element("span", { className: "model" }), element("span", { className: "status" })];
  const footer = element("footer", {}, switcher.node, copy, regenerate, model, status);
  const parts = [leftOut, thinking, content.node, problem, footer];
  const node = element("article", { className: "assistant", ariaLabel: "Answer" }, ...parts);
  thinking.addEventListener("toggle", () => reasoning.show(answer.reasoning));

  function update(chat, message, runningAnswer) {
    answer = message;
    const isRunning = message === runningAnswer;
    const isCut = message.state === "unfinished" && !isRunning;
    node.ariaBusy = isRunning;
    setText(leftOut, leftOutNote(message));
    thinking.hidden = !message.reasoning;
    if (thinking.open) reasoning.show(message.reasoning);
    content.show(message.content);
    setText(problemText, isCut ? UNFINISHED : message.problem);
    problem.hidden = !problemText.textContent;
    problem.classList.toggle("mild", message.state === "length");
    retry.hidden = message.state === "length";
    switcher.update(chat, message, Boolean(runningAnswer));
    copy.hidden = !message.content;
    retry.disabled = regenerate.disabled = Boolean(runningAnswer);
    setText(model, message.model);
    setText(status, statusLine(message, isRunning));
  }
  return { node, update };
}

function leftOutNote({ droppedMessages, droppedImages, state }) {
  if (state === "refused") return "";
  const messages = `The context is full, so the model was not given the first ${plural(droppedMessages, "message")}.`;
  const images = `This model cannot see, so it was not given ${plural(droppedImages, "image")}.`;
  return [droppedMessages && messages, droppedImages && images].filter(Boolean).join(" ");
}

function statusLine({ tokens, tokensPerSecond, state, content }, isRunning) {
  const parts = [];
  if (tokens) parts.push(plural(tokens, "token"));
  if (tokensPerSecond > 0) parts.push(`${tokensPerSecond.toFixed(1)} tokens/s`);
  if (isRunning && !tokens) parts.push("waiting…");
  if (state === "stopped") parts.push("stopped");
  if (state === "done" && !content) parts.push("the answer is empty");
  return parts.map((part) => `· ${part}`).join(" ");
}
