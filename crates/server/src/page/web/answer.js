// Fills in an answer from the server's stream.

import { streamChat } from "./api.js";
import { connect } from "./connection.js";
import { thread } from "./conversation.js";
import { isTooLarge, Prompt } from "./prompt.js";
import { saveChat } from "./storage.js";

const SAVE_INTERVAL_MS = 1000;
const LEFT_OUT = "If you go on, this question is left out.";

// Never throws: how it ended is in the answer's `state` and `problem`.
export async function fillAnswer(chat, answer, model, signal, onProgress) {
  const { system, ...sampling } = chat.settings;
  const prompt = new Prompt(thread(chat, answer.parent), model, chat.settings);
  let savedAt = performance.now();
  function progress() {
    onProgress();
    if (performance.now() - savedAt < SAVE_INTERVAL_MS) return;
    savedAt = performance.now();
    saveChat(chat);
  }
  try {
    await prompt.fit(signal);
    while (answer.state === "unfinished") {
      Object.assign(answer, { droppedMessages: prompt.start, droppedImages: prompt.droppedImages });
      const chunks = streamChat({ model: model.name, messages: prompt.messages(), ...sampling }, signal);
      try {
        await read(chunks, answer, sampling.max_tokens, progress);
      } catch (error) {
        // The server may add to the prompt, so its refusal counts for more than our count.
        if (!isTooLarge(error) || !prompt.dropTurn()) throw error;
      }
    }
  } catch (error) {
    fail(answer, error, signal);
  }
}

async function read(chunks, answer, maxTokens, onProgress) {
  let firstTokenAt;
  let finishReason;
  for await (const { choices, usage } of chunks) {
    const { delta = {}, finish_reason } = choices[0] ?? {};
    finishReason ??= finish_reason;
    if (delta.content || delta.reasoning_content) {
      answer.content += delta.content ?? "";
      answer.reasoning += delta.reasoning_content ?? "";
      answer.tokens += 1;
      firstTokenAt ??= performance.now();
    }
    answer.tokens = usage?.completion_tokens ?? answer.tokens;
    const seconds = (performance.now() - firstTokenAt) / 1000;
    if (seconds > 0) answer.tokensPerSecond = (answer.tokens - 1) / seconds;
    onProgress();
  }
  answer.state = finishReason === "length" ? "length" : "done";
  if (answer.state === "length") {
    answer.problem =
      answer.tokens >= maxTokens
        ? "The answer was cut off at Max tokens, which is in Settings."
        : "The answer was cut off because the context is full. The server's --ctx sets its size.";
  }
}

function fail(answer, error, signal) {
  if (signal.aborted) {
    answer.state = "stopped";
    return;
  }
  const isQuestionAtFault = isTooLarge(error) || error.param === "messages";
  answer.state = isQuestionAtFault ? "refused" : "failed";
  answer.problem = isQuestionAtFault ? `${error.message.replace(/\.?$/, ".")} ${LEFT_OUT}` : error.message;
  // The server may have been restarted with another key or other models.
  if (error.status === 401 || error.code === "model_not_found") connect();
}
