// The conversation. A turn is {prompt, images, reasoning, text}, and gains some of {error, finish, usage,
// seconds}. One turn runs at a time, and it is the last.
import { streamChat } from "./api.js";
import { byId, copy, count, recall, remember, setText, setTextOrHide } from "./dom.js";
import { hasImages, startImages, takeImages, thumbnail } from "./images.js";
import { showMarkdown } from "./markdown.js";

const [scroller, list, field, effort] = ["scroller", "turns", "prompt", "effort"].map(byId);
const NEAR_THE_END_PX = 40;

let turns = recall("turns", []);
let running = null; // {turn, abort}
let contextTokens = 0;

// ---- Showing

function describeOutcome(turn) {
  if (turn.error) return "";
  if (!turn.usage) return "Stopped";
  const size = `${count(turn.usage.completion_tokens)} tokens in ${turn.seconds.toFixed(1)} s`;
  return turn.finish === "length" ? `${size}. The context is full: start a new chat` : size;
}

function showTurn(turn, view) {
  const part = (selector) => view.querySelector(selector);
  const busy = running?.turn === turn;
  view.setAttribute("aria-busy", busy);
  part(".pending").hidden = !busy || Boolean(turn.reasoning || turn.text);
  part("details").hidden = !turn.reasoning;
  setText(part("summary"), busy && !turn.text ? "Reasoning…" : "Reasoning");
  const reasoning = part(".reasoning").firstChild;
  reasoning.appendData(turn.reasoning.slice(reasoning.length));
  showMarkdown(part(".reply"), turn.text);
  setTextOrHide(part(".error"), turn.error);
  setTextOrHide(part(".outcome"), busy ? "" : describeOutcome(turn));
  part(".copy").hidden = !turn.text;
}

function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

function addView(turn) {
  const view = byId("turn").content.firstElementChild.cloneNode(true);
  const button = view.querySelector(".copy");
  view.querySelector(".prompt").textContent = turn.prompt;
  view.querySelector(".prompt").hidden = !turn.prompt;
  for (const image of (turn.images ?? []).map(thumbnail)) {
    image.onload = scrollToEnd; // it has no height until then
    view.querySelector(".images").append(image);
  }
  view.querySelector(".reasoning").append("");
  button.onclick = () => copy(button, turn.text);
  view.querySelector(".again").onclick = () => {
    view.remove();
    const { prompt, images } = turns.pop();
    ask(prompt, images);
  };
  showTurn(turn, view);
  list.append(view);
  scrollToEnd();
  return view;
}

// Follows a growing reply, unless the reader has scrolled away from it.
function update(turn, view) {
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
  showTurn(turn, view);
  if (following) scrollToEnd();
}

function showControls() {
  const used = turns.findLast((turn) => turn.usage)?.usage.total_tokens;
  setText(byId("context"), used && contextTokens ? `${count(used)} / ${count(contextTokens)} tokens` : "");
  byId("welcome").hidden = turns.length > 0;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

const hasMessage = () => Boolean(field.value.trim()) || hasImages();

function fitField() {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
  byId("send").disabled = !hasMessage();
}

// ---- Asking

function userMessage({ prompt, images }) {
  if (!images?.length) return { role: "user", content: prompt };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...parts, { type: "text", text: prompt }] };
}

// A prompt that failed with no reply is left out: one that was too long would fail every later turn too.
function earlierMessages() {
  return turns.filter((turn) => turn.text || !turn.error).flatMap((turn) => [
    userMessage(turn),
    { role: "assistant", content: turn.text, reasoning_content: turn.reasoning },
  ]);
}

function takeChunk(turn, chunk) {
  const [choice] = chunk.choices;
  turn.reasoning += choice?.delta.reasoning_content ?? "";
  turn.text += choice?.delta.content ?? "";
  turn.finish ??= choice?.finish_reason;
  turn.usage ??= chunk.usage;
}

// Images soon fill what a tab may store. The text then outlasts a reload without them.
function rememberTurns() {
  if (remember("turns", turns)) return;
  const lost = "[An image was here. It was too large to keep when the page was reloaded.]\n\n";
  const withoutImages = ({ images, ...turn }) => (images?.length ? { ...turn, prompt: lost + turn.prompt } : turn);
  remember("turns", turns.map(withoutImages));
}

async function ask(prompt, images = []) {
  const turn = { prompt, images, reasoning: "", text: "" };
  const messages = [...earlierMessages(), userMessage(turn)];
  const abort = new AbortController();
  const start = performance.now();
  running = { turn, abort };
  turns.push(turn);
  showControls();
  const view = addView(turn);
  focusField();

  let frame = 0; // tokens can come faster than frames
  try {
    for await (const chunk of streamChat(messages, effort.value, abort.signal)) {
      takeChunk(turn, chunk);
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        update(turn, view);
      });
    }
  } catch (error) {
    if (!abort.signal.aborted) turn.error = error.message;
  }
  turn.seconds = (performance.now() - start) / 1000;
  running = null;
  update(turn, view);
  showControls();
  rememberTurns();
}

// ---- Controls

// On a touch screen, focus would raise the keyboard over the reply, and there is no Shift+Enter.
const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

function focusField() {
  if (hasKeyboard()) field.focus();
}

function send(event) {
  event.preventDefault();
  if (running || !hasMessage()) return;
  ask(field.value, takeImages());
  field.value = "";
  fitField();
}

function stop() {
  running?.abort.abort();
  focusField();
}

export const hasConversation = () => turns.length > 0;

export function newChat() {
  stop();
  turns = [];
  remember("turns", turns);
  list.replaceChildren();
  showControls();
}

export function setContext(tokens) {
  contextTokens = tokens;
  showControls();
}

export function startChat() {
  effort.value = recall("effort", effort.value);
  effort.onchange = () => remember("effort", effort.value);
  byId("composer").onsubmit = send;
  byId("stop").onclick = stop;
  for (const example of byId("examples").children) example.onclick = () => ask(example.textContent);
  field.oninput = fitField;
  field.onkeydown = (event) => {
    // An input method takes Enter to choose a word. Safari tells of that by the key code alone.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key === "Enter" && !event.shiftKey && !composing && hasKeyboard()) send(event);
  };
  addEventListener("keydown", (event) => {
    const closesDialog = document.querySelector("dialog[open]");
    if (event.key === "Escape" && running && !event.isComposing && !closesDialog) stop();
  });
  addEventListener("pagehide", rememberTurns);
  startImages(fitField);
  showControls();
  fitField();
  turns.forEach(addView);
}
