// Shows a text that may still be growing, as the server renders it. What it does not render is shown as written.

import { renderMarkdown } from "./api.js";
import { element } from "./dom.js";
import { parse, patch } from "./patch.js";

// Rendering shares the server's cores with the model, so a pause follows each request: this many times what it took.
const PAUSE_FACTOR = 3;
const MIN_PAUSE_MS = 60;
const MAX_PAUSE_MS = 1000;

// Views whose update waits for the selection to move, and those that wait for the server to be reachable.
const held = new Set();
const failed = new Set();
// The page has one request under way, which leaves the browser's other connections to the chat.
let lastRequest = Promise.resolve();

export class MarkdownView {
  node = element("div", { className: "markdown", dir: "auto" });
  #text = "";
  #shownText = "";
  // The longest start of the text that the server has rendered.
  #rendered = { text: "", html: "" };
  #problem = "";
  #isRendering = false;
  // A text that is over the server's limits stays so as it grows.
  #isRefused = false;

  async show(text) {
    this.#text = text;
    if (this.#isRendering) return;
    this.#isRendering = true;
    while (this.#shownText !== this.#text) {
      this.node.ariaBusy = true;
      const milliseconds = await (lastRequest = lastRequest.then(() => this.#render()));
      this.draw();
      this.node.ariaBusy = this.#shownText !== this.#text;
      const pause = Math.min(Math.max(PAUSE_FACTOR * milliseconds, MIN_PAUSE_MS), MAX_PAUSE_MS);
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    this.#isRendering = false;
  }

  async retry() {
    await (lastRequest = lastRequest.then(() => this.#render()));
    this.draw();
    this.node.ariaBusy = this.#shownText !== this.#text;
  }

  // Returns the time that the server took.
  async #render() {
    const [text, startedAt] = [this.#text, performance.now()];
    failed.delete(this);
    try {
      if (this.node.isConnected && !this.#isRefused) {
        this.#rendered = { text, html: await renderMarkdown(text) };
        this.#problem = "";
      }
    } catch (error) {
      this.#isRefused = error.status === 400;
      this.#problem = error.status ? `Shown without formatting. ${error.message}` : "";
      if (!this.#isRefused) failed.add(this);
    }
    this.#shownText = text;
    return performance.now() - startedAt;
  }

  draw() {
    const nodes = parse(this.#rendered.html);
    const rest = this.#shownText.slice(this.#rendered.text.length);
    if (rest) nodes.push(element("p", { className: "verbatim" }, rest));
    if (this.#problem) nodes.push(element("p", { className: "quiet" }, this.#problem));
    if (patch(this.node, nodes)) held.delete(this);
    else held.add(this);
  }
}

document.addEventListener("selectionchange", () => held.forEach((view) => view.draw()));
document.addEventListener("reachable", () => failed.forEach((view) => view.retry()));
