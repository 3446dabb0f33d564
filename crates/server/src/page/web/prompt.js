// Turns a thread into the messages of a request, without its oldest turns if they do not fit the context.

import { countTokens } from "./api.js";

// The room that is kept for the answer: a share of the context, up to a number of tokens.
const ANSWER_SHARE = 1 / 4;
const MAX_ANSWER_ROOM = 4096;
// A prompt that must be cut is cut to this share of the context. The next few turns then keep its start, and with it
// the server's prefix cache.
const SHARE_AFTER_CUT = 1 / 2;

export function isTooLarge(error) {
  return error.code === "context_length_exceeded" || error.code === "request_too_large";
}

export class Prompt {
  // The index in the thread of the first message that is sent.
  start = 0;

  // `thread` ends with a question.
  constructor(thread, model, { system, enable_thinking }) {
    Object.assign(this, { thread, model, system, enable_thinking });
    this.turns = [...thread.keys()].filter((index) => thread[index].role === "user" && this.#isUsable(index));
  }

  // A question that the server refused would be refused again, and an answer with no text says nothing.
  #isUsable(index) {
    const { role, content } = this.thread[index];
    return role === "user" ? this.thread[index + 1]?.state !== "refused" : Boolean(content);
  }

  #sent(start) {
    return this.thread.filter((_, index) => index >= start && this.#isUsable(index));
  }

  get droppedImages() {
    return this.model.sees ? 0 : this.#sent(this.start).flatMap((message) => message.images ?? []).length;
  }

  messages(start = this.start) {
    const merged = [];
    for (const { role, content, images = [], reasoning } of this.#sent(start)) {
      const [last, urls] = [merged.at(-1), this.model.sees ? images : []];
      // Many chat templates insist that the roles alternate.
      if (last?.role === role) {
        last.text += `\n\n${content}`;
        last.urls = [...last.urls, ...urls];
      } else {
        merged.push({ role, text: content, urls, reasoning });
      }
    }
    const system = this.system ? [{ role: "system", content: this.system.toWellFormed() }] : [];
    return [...system, ...merged.map(wireMessage)];
  }

  async fit(signal) {
    if (this.turns.length === 1) return;
    const leavesRoom = ({ count, context }) => count + Math.min(context * ANSWER_SHARE, MAX_ANSWER_ROOM) <= context;
    const lastAnswer = this.thread.findLast(({ model, content }) => model === this.model.name && content);
    const lastStart = lastAnswer?.droppedMessages ?? 0;
    for (const start of new Set([0, lastStart])) {
      this.start = start;
      if (await this.#passes(start, leavesRoom, signal)) return;
    }
    // The question is always sent, and the turn before it whenever that leaves room.
    let [low, high] = [1, this.turns.length - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      const isPreviousTurn = middle === this.turns.length - 2;
      const test = isPreviousTurn ? leavesRoom : ({ count, context }) => count <= context * SHARE_AFTER_CUT;
      if (await this.#passes(this.turns[middle], test, signal)) high = middle;
      else low = middle + 1;
    }
    this.start = this.turns[low];
  }

  // Returns false if only the last question is left.
  dropTurn() {
    const next = this.turns.filter((index) => index >= this.start)[1];
    this.start = next ?? this.start;
    return next !== undefined;
  }

  async #passes(start, test, signal) {
    const request = { model: this.model.name, messages: this.messages(start), enable_thinking: this.enable_thinking };
    try {
      return test(await countTokens(request, signal));
    } catch (error) {
      if (isTooLarge(error)) return false;
      throw error;
    }
  }
}

function wireMessage({ role, text, urls, reasoning }) {
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text: text.toWellFormed() }] : text.toWellFormed();
  return { role, content, ...(reasoning && { reasoning_content: reasoning }) };
}
