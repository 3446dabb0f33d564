// The chat page: an ordinary client of /v1/chat/completions. The conversation lives only in this tab.

import { element, markdown } from "./markdown.js";

const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
let messages = [];
let answering = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${page.key.value}` };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.status === 401) {
    page.key.hidden = false;
    throw new Error("Enter this server's API key above.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function listModels() {
  try {
    const { data } = await (await call("models")).json();
    page.model.replaceChildren(...data.map((model) => new Option(model.id, model.id)));
    page.problem.textContent = "";
  } catch (error) {
    page.problem.textContent = error.message;
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) yield JSON.parse(line.slice(6));
  }
}

// Renders a streaming reply at most once a frame, and scrolls with it unless the user has scrolled away.
function replyView(reply) {
  const [reasoning, body, footer] = [element("div"), element("div"), element("footer")];
  const thinking = element("details", element("summary", "Thinking"), reasoning);
  const node = Object.assign(element("article", thinking, body, footer), { className: "assistant" });
  let status = "Reading…";
  let frame = 0;
  function draw() {
    const follows = page.log.scrollHeight - page.log.scrollTop - page.log.clientHeight < 60;
    thinking.hidden = !reply.reasoning_content;
    reasoning.textContent = reply.reasoning_content;
    body.replaceChildren(...markdown(reply.content));
    footer.textContent = status;
    if (follows) page.log.scrollTop = page.log.scrollHeight;
    frame = 0;
  }
  function update(newStatus) {
    status = newStatus;
    frame ||= requestAnimationFrame(draw);
  }
  draw();
  return { node, update };
}

async function ask(text) {
  const conversation = messages;
  const question = { role: "user", content: text };
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const asked = Object.assign(element("article", text), { className: "user" });
  const view = replyView(reply);
  page.log.append(asked, view.node);
  page.log.scrollTop = page.log.scrollHeight;

  let [tokens, first, last, suffix] = [0, 0, 0, ""];
  const speed = () => (last > first ? `, ${((1000 * (tokens - 1)) / (last - first)).toFixed(1)} tokens/s` : "");
  const status = () => `${tokens} tokens${speed()}${suffix}`;
  try {
    const request = { model: page.model.value, messages: [...conversation, question] };
    const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
    for await (const chunk of chunks(await call("chat/completions", { method: "POST", body, signal: answering.signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
      if (delta.content || delta.reasoning_content) {
        reply.content += delta.content ?? "";
        reply.reasoning_content += delta.reasoning_content ?? "";
        last = performance.now();
        first ||= last;
        tokens += 1;
      }
      if (finish_reason === "length") suffix = "; the context is full";
      tokens = chunk.usage?.completion_tokens ?? tokens;
      if (tokens) view.update(status());
    }
  } catch (error) {
    suffix = "; stopped";
    if (error.name !== "AbortError") page.problem.textContent = error.message;
    if (!tokens) {
      // No token arrived, so put the message back in the text box to be edited or sent again.
      asked.remove();
      view.node.remove();
      page.text.value ||= text;
      return;
    }
  }
  view.update(status());
  conversation.push(question, reply);
}

function setAnswering(controller) {
  answering = controller;
  page.send.hidden = Boolean(controller);
  page.stop.hidden = !controller;
}

page.form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = page.text.value;
  if (answering || !text.trim()) return;
  page.text.value = page.problem.textContent = "";
  setAnswering(new AbortController());
  await ask(text);
  setAnswering(null);
  page.text.focus();
});
page.text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  page.form.requestSubmit();
});
page.stop.addEventListener("click", () => answering?.abort());
page.clear.addEventListener("click", () => {
  answering?.abort();
  messages = [];
  page.log.replaceChildren();
  page.problem.textContent = "";
});
page.key.addEventListener("change", listModels);
listModels();
