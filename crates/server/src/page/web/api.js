// Calls the server, and turns each way in which that fails into a sentence.

import { preference } from "./storage.js";

const tabKey = preference("sessionStorage", "key");
const rememberedKey = preference("localStorage", "key");

const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const CUT = "The connection was lost before the answer was complete.";

export class ServerError extends Error {
  // `code`, `param` and `status` are set only if the error comes from packwise itself.
  constructor(message, { code, param, status } = {}) {
    super(message);
    Object.assign(this, { code, param, status });
  }
}

export function apiKey() {
  return tabKey.get() || rememberedKey.get() || "";
}

export function setApiKey(key, isRemembered) {
  tabKey.set(key);
  rememberedKey.set(isRemembered ? key : null);
}

async function call(path, body, signal) {
  // `Authorization` is left to a proxy that asks for a password.
  const headers = { "Content-Type": "application/json", ...(apiKey() && { "x-api-key": apiKey() }) };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new ServerError(UNREACHABLE);
  });
  if (!response.ok) throw await failure(response);
  return response;
}

async function failure(response) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? error;
  if (typeof message !== "string") return foreignReply(response);
  if (status === 401) return new ServerError("The server needs its API key.", { status });
  if (status === 429) return new ServerError("The server is busy: its queue is full. Retry in a moment.", { status });
  return new ServerError(message, { code: error.code, param: error.param, status });
}

function foreignReply({ status, ok }) {
  if (ok) return new ServerError("A proxy answered in place of the server. Reload the page, as it may want a login.");
  const remedy = status === 413 ? "It takes no request of this size." : "Check that the server is running.";
  return new ServerError(`A proxy answered in place of the server, with HTTP status ${status}. ${remedy}`);
}

async function callForJson(path, body, signal) {
  const response = await call(path, body, signal);
  return response.json().catch((error) => {
    throw error instanceof SyntaxError ? foreignReply(response) : new ServerError(UNREACHABLE);
  });
}

// The models that have a chat template. Those are the ones for which the server lists the capability "tools".
export async function chatModels() {
  const { models } = await callForJson("api/tags");
  return models
    .filter(({ capabilities }) => capabilities.includes("tools"))
    .map(({ name, capabilities }) => ({ name, sees: capabilities.includes("vision") }));
}

export async function countTokens(request, signal) {
  const { count, max_model_len: context } = await callForJson("tokenize", request, signal);
  return { count, context };
}

export async function renderMarkdown(text) {
  return (await callForJson("page/render", { text: text.toWellFormed() })).html;
}

// Yields the chunks of a chat completion, and throws unless the stream ends as a whole one does.
export async function* streamChat(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) throw foreignReply(response);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(CUT);
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = parseChunk(data);
      if (chunk.error) throw new ServerError(chunk.error.message, { code: chunk.error.code });
      yield chunk;
    }
  }
}

function parseChunk(data) {
  try {
    return JSON.parse(data);
  } catch {
    throw new ServerError(CUT);
  }
}
