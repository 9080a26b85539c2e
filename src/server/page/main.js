// Starts the page, and polls the server's status while the page can be seen.
import { fetchStatus, hasKey, setKey } from "./api.js";
import { hasConversation, newChat, setContext, startChat } from "./chat.js";
import { byId, setText, setTextOrHide } from "./dom.js";
import { setVision } from "./images.js";
import { startMap } from "./map.js";
import { showPanel } from "./panel.js";

const POLL_MS = 500;
const RETRY_MS = 2000;

const next = (target, name) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function cautionFor(model) {
  if (model.synthetic) return "This model's weights are random, so its words are noise.";
  if (model.demo) return "This is the demo model: a toy that knows a few hundred facts. It is not GLM.";
  return model.chat_warning;
}

function showState(name, text, trouble) {
  byId("state").className = name;
  setText(byId("state"), text);
  setTextOrHide(byId("trouble"), trouble);
}

function showStatus(status) {
  const { model, engine } = status;
  setText(byId("model"), model.name);
  setTextOrHide(byId("caution"), cautionFor(model));
  byId("examples").hidden = !model.demo;
  document.querySelector("h1").title = `Version ${status.version}`;
  showState(engine ? "ready" : "", engine ? "Ready" : "Loading");
  setVision(model.vision);
  setContext(engine?.context);
  showPanel(status);
}

async function askForKey() {
  showState("", "Locked");
  byId("wrong-key").hidden = !hasKey();
  byId("key-dialog").showModal();
  await next(byId("key-dialog"), "close");
  setKey(byId("key").value.trim().replace(/[^!-~]/g, "?")); // a header can carry nothing else
  byId("key").value = "";
}

async function poll() {
  for (;;) {
    while (document.hidden) await next(document, "visibilitychange");
    try {
      showStatus(await fetchStatus());
      await sleep(POLL_MS);
    } catch (error) {
      showPanel(null);
      if (error.status === 401) {
        await askForKey();
      } else {
        showState("offline", "Offline", error.message);
        await sleep(RETRY_MS);
      }
    }
  }
}

// Pressing the button switches a class of the body, which the style sheets act on.
function bindToggle(id, className) {
  const set = (on) => byId(id).setAttribute("aria-pressed", document.body.classList.toggle(className, on));
  byId(id).onclick = () => set(!document.body.classList.contains(className));
  return set;
}

const setPanelOnly = bindToggle("toggle-panel", "panel-only");
bindToggle("widen", "wide-panel");

function startAnew() {
  byId("discard-dialog").close(); // first, so that the field can take the focus
  setPanelOnly(false);
  newChat();
}
byId("discard").onclick = startAnew;
byId("new-chat").onclick = () => (hasConversation() ? byId("discard-dialog").showModal() : startAnew());
addEventListener("keydown", (event) => {
  if (!(event.ctrlKey || event.metaKey) || !event.shiftKey || event.key.toLowerCase() !== "o") return;
  event.preventDefault();
  byId("new-chat").click();
});
startChat();
startMap();
poll();
