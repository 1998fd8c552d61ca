// One reply, as it streams: its reasoning, its text and its figures.

import { count, element, update } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "cut off at the token limit", abort: "ended by the server", stopped: "stopped" };
const PAUSE_MS = 3000;
const REST = 4; // A long reply is slow to draw. Resting this many times as long leaves time to type and scroll.

export class Reply {
  content = "";
  reasoning = "";
  usage = null;
  finishReason = null;
  sentAt = performance.now();
  first = null; // The time and the count of tokens when the first text came, and when the latest did.
  latest = null;
  frame = null;
  drawMs = 0;

  constructor() {
    this.summary = element("summary", {});
    this.thoughts = element("div", { dir: "auto" });
    this.fold = element("details", { class: "reasoning", hidden: "" }, this.summary, this.thoughts);
    this.text = element("div", { class: "text" });
    this.figures = element("p", { class: "figures" });
    const attributes = { class: "assistant", "aria-label": "Reply", "aria-busy": true };
    this.node = element("article", attributes, this.fold, this.text, this.figures);
    this.timer = setInterval(() => this.drawFigures(), 500);
    this.drawFigures();
  }

  get message() {
    return { role: "assistant", content: this.content, reasoning_content: this.reasoning || undefined };
  }

  add({ choices: [choice], usage }) {
    this.usage = usage ?? this.usage;
    if (!choice) return;
    this.content += choice.delta.content ?? "";
    this.reasoning += choice.delta.reasoning ?? "";
    this.finishReason = choice.finish_reason;
    if (!this.usage.completion_tokens) return;
    this.latest = { at: performance.now(), tokens: this.usage.completion_tokens };
    if (!this.first || this.first.at > this.latest.at - 1) this.first = this.latest; // One read may hold many steps.
    this.frame ??= setTimeout(() => requestAnimationFrame(() => this.draw()), REST * this.drawMs);
  }

  end(finishReason = this.finishReason) {
    this.finishReason = finishReason;
    clearInterval(this.timer);
    this.timer = null;
    this.draw();
    this.node.setAttribute("aria-busy", false);
  }

  draw() {
    const start = performance.now();
    this.frame = null;
    this.fold.hidden = !this.reasoning.trim();
    this.summary.textContent = this.timer && !this.content ? "Reasoning…" : "Reasoning";
    update(this.thoughts, [new Text(this.reasoning.trim())]);
    update(this.text, markdown(this.content));
    this.drawFigures();
    this.node.getBoundingClientRect(); // This forces the layout, so that it is timed too.
    this.drawMs = performance.now() - start;
  }

  drawFigures() {
    const { first, latest, usage } = this;
    const silence = performance.now() - (latest?.at ?? this.sentAt);
    const isWaiting = this.timer && (!first || silence > PAUSE_MS);
    const speed = first && (1000 * (latest.tokens - first.tokens)) / (latest.at - first.at);
    const figures = [
      speed && `${count(speed)} tokens/s`,
      usage && `${count(usage.completion_tokens)} tokens`,
      first && `first after ${((first.at - this.sentAt) / 1000).toFixed(2)} s`,
      usage && `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
      isWaiting && `waiting for the server, ${Math.floor(silence / 1000)} s`,
      ENDINGS[this.finishReason],
    ];
    this.figures.textContent = figures.filter(Boolean).join(" · ");
  }
}
