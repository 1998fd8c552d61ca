// The conversation, and the form that adds to it.

import { events } from "./api.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";

const form = byId("composer");
const prompt = byId("prompt");
const attachments = byId("attachments");
let history = [];
let running = null; // The AbortController of the reply in progress.

async function send() {
  const text = prompt.value;
  const thumbnails = [...attachments.children];
  const urls = thumbnails.map((button) => button.firstChild.src);
  if (running || !(text.trim() || urls.length)) return;
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: urls.length ? [...parts, { type: "text", text }] : text };
  const images = urls.map((src) => element("img", { src, alt: "Your image" }));
  const bubble = element("article", { class: "user", dir: "auto", "aria-label": "Your message" }, images, text);
  const reply = new Reply();
  prompt.value = byId("problem").textContent = "";
  attachments.replaceChildren();
  byId("messages").append(bubble, reply.node);
  bubble.scrollIntoView();

  await stream([...history, question], reply);

  if (!bubble.isConnected) return; // A new chat has begun.
  if (reply.content || reply.reasoning || reply.finishReason === "stop" || reply.finishReason === "length") {
    history.push(question, reply.message);
  } else {
    // A message that got no reply goes back to the form. In the history, it might fail every later turn.
    bubble.remove();
    reply.node.remove();
    prompt.value = [text, prompt.value].filter(Boolean).join("\n");
    attachments.prepend(...thumbnails);
  }
}

async function stream(messages, reply) {
  setRunning(new AbortController());
  try {
    for await (const event of events("v1/chat/completions", requestBody(messages), running.signal)) reply.add(event);
    reply.end();
  } catch (error) {
    const isFull = error.cause?.code === "context_length_exceeded" && history.length;
    const advice = isFull ? ' "New chat" drops the earlier messages and keeps this one.' : "";
    if (!running.signal.aborted) byId("problem").textContent = error.message + advice;
    reply.end(running.signal.aborted ? "stopped" : null);
  }
  setRunning(null);
}

function requestBody(messages) {
  const { system, temperature, max_tokens, reasoning_effort } = Object.fromEntries(new FormData(form));
  return {
    model: byId("model").value || undefined,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: temperature ? Number(temperature) : undefined,
    max_tokens: max_tokens ? Number(max_tokens) : undefined,
    reasoning_effort: reasoning_effort || undefined,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true }, // A stopped reply has its figures too.
  };
}

function setRunning(controller) {
  running = controller;
  const [shown, hidden] = running ? [byId("stop"), byId("send")] : [byId("send"), byId("stop")];
  const hadFocus = document.activeElement === hidden;
  shown.hidden = false;
  hidden.hidden = true;
  if (hadFocus) shown.focus();
}

function attach(files) {
  for (const file of files) {
    if (byId("attach").hidden || !file.type.startsWith("image/")) {
      byId("problem").textContent = byId("attach").hidden ? "This model takes no images." : `${file.name} is not an image.`;
      continue;
    }
    const image = element("img", { alt: "" });
    const button = element("button", { type: "button", title: `Remove ${file.name}` }, image);
    button.onclick = () => {
      button.remove();
      prompt.focus();
    };
    const reader = new FileReader();
    reader.onload = () => {
      image.src = reader.result;
      attachments.append(button);
    };
    reader.readAsDataURL(file);
  }
}

/** `navigator.clipboard` is missing over plain HTTP, which is how a phone reaches a workstation. */
function copyCode(button) {
  getSelection().selectAllChildren(button.closest("figure").querySelector("code"));
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

/** Keeps the end of the conversation in view, unless the reader has scrolled up. */
function followReplies() {
  const scroller = byId("scroller");
  let height = 0;
  new ResizeObserver(() => {
    if (scroller.scrollTop + scroller.clientHeight > height - 40) scroller.scrollTop = scroller.scrollHeight;
    height = scroller.scrollHeight;
  }).observe(byId("messages"));
}

function showOptions(isShown) {
  byId("options").hidden = !isShown;
  byId("show-options").setAttribute("aria-expanded", isShown);
}

export function startChat() {
  form.onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  form.addEventListener("invalid", () => showOptions(true), true);
  prompt.onkeydown = (event) => {
    const hasShiftKey = !matchMedia("(pointer: coarse)").matches; // On a phone, Enter is the only way to a new line.
    const isComposing = event.isComposing || event.keyCode === 229; // Safari gives only the code.
    if (event.key !== "Enter" || event.shiftKey || isComposing || !hasShiftKey) return;
    event.preventDefault();
    form.requestSubmit();
  };
  prompt.onpaste = ({ clipboardData }) => {
    if (!clipboardData.getData("text/plain")) attach(clipboardData.files); // Spreadsheets copy a picture of their text.
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  };
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") attach(event.dataTransfer.files);
  };
  byId("stop").onclick = () => running?.abort();
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => {
    attach(target.files);
    target.value = "";
  };
  byId("show-options").onclick = () => showOptions(byId("options").hidden);
  byId("messages").onclick = ({ target }) => {
    if (target.matches(".copy")) copyCode(target);
  };
  byId("clear").onclick = () => {
    running?.abort();
    history = [];
    byId("messages").replaceChildren();
    byId("problem").textContent = "";
    prompt.focus();
  };
  followReplies();
}
