// The engine's panel: speed, experts and the memory plan, from the server's status. It covers every client.
import { byId, count, element, setText } from "./dom.js";
import { showMap } from "./map.js";

const SPEED_SAMPLES = 60;
const USES = {
  dense: "Dense weights",
  experts: "Routed experts",
  context: "KV cache and state",
  prefixes: "Prefix cache",
  working: "Activations and buffers",
  vision: "Vision tower",
  server: "HTTP server",
  allowances: "Driver and program",
};

let previous = null; // the last status, if it had an engine
let speeds = [];

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const rate = (tokS) => (tokS >= 100 ? count(Math.round(tokS)) : tokS.toFixed(tokS >= 1 ? 1 : 2));

function size(bytes) {
  if (bytes === 0) return "–";
  return bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(2)} GiB`;
}

function row(colour, name, values) {
  const head = element("th", "", [element("i", `swatch ${colour}`), name]);
  return element("tr", "", [head, ...values.map((value) => element("td", "", [value]))]);
}

// ---- Speed

// In tokens a second, or 0 if there were none. With no earlier tally, it is the mean since the start.
function speedBetween(before, now) {
  const microseconds = now.microseconds - (before?.microseconds ?? 0);
  return microseconds > 0 ? (1e6 * (now.tokens - (before?.tokens ?? 0))) / microseconds : 0;
}

function drawSpeeds() {
  const top = Math.max(...speeds);
  const samples = speeds.length > 1 ? speeds : [top, top];
  const line = samples.map((speed, i) => `${(100 * i) / (samples.length - 1)},${40 - (36 * speed) / top}`);
  byId("speed-line").setAttribute("points", line.join(" "));
  byId("speed-area").setAttribute("points", `0,40 ${line.join(" ")} 100,40`);
}

// A figure stays until there is a newer one.
function showSpeed(survey, before) {
  const decode = speedBetween(before?.decode, survey.decode);
  const prefill = speedBetween(before?.prefill, survey.prefill);
  if (prefill) setText(byId("prefill"), `${rate(prefill)} tok/s`);
  if (!decode) return;
  setText(byId("decode"), rate(decode));
  speeds = [...speeds, decode].slice(-SPEED_SAMPLES);
  drawSpeeds();
}

// ---- Experts

function showExperts({ model, engine, survey: { tiers } }) {
  const names = [engine.unified ? "Memory" : "VRAM", "RAM", "Disk"];
  const layers = model.expert_layers;
  showMap({ firstLayer: model.layers - layers, layers, experts: model.experts, tiers, names });

  const held = [0, 0, 0];
  for (const tier of tiers) held[tier]++;
  const present = !engine.streamed ? [0] : engine.unified ? [0, 2] : [0, 1, 2];
  const rows = present.map((tier) => {
    const picks = engine.streamed ? percent(engine.picks[tier], sum(engine.picks)) : "All";
    return row(`tier-${tier}`, names[tier], [count(held[tier]), percent(held[tier], tiers.length), picks]);
  });
  if (rows.map((made) => made.textContent).join("") !== byId("tiers").textContent)
    byId("tiers").replaceChildren(...rows);
}

// ---- Memory

function budget(name, bytesOf) {
  const used = sum(Object.keys(USES).map(bytesOf));
  const parts = Object.keys(USES).filter(bytesOf).map((use) => {
    const part = element("i", use);
    part.style.width = `${(100 * bytesOf(use)) / bytesOf("available")}%`;
    return part;
  });
  const amount = element("span", "hint", [`${size(used)} of ${size(bytesOf("available"))}`]);
  return element("div", "budget", [element("p", "row", [name, amount]), element("div", "bar", parts)]);
}

// Each use has [device bytes, host bytes].
function showMemory({ memory, unified, context }) {
  const sides = unified
    ? { Memory: (use) => sum(memory[use]) }
    : { VRAM: (use) => memory[use][0], RAM: (use) => memory[use][1] };
  const head = element("tr", "", ["Use", ...Object.keys(sides)].map((name) => element("th", "", [name])));
  const rows = Object.keys(USES).filter((use) => sum(memory[use]) > 0).map((use) =>
    row(use, USES[use], Object.values(sides).map((bytesOf) => size(bytesOf(use)))),
  );
  byId("budgets").replaceChildren(...Object.entries(sides).map(([name, bytesOf]) => budget(name, bytesOf)));
  byId("memory").replaceChildren(element("thead", "", [head]), element("tbody", "", rows));
  setText(byId("planned-context"), `for a context of ${count(context)} tokens`);
}

// ---- The whole

function begin({ engine }) {
  speeds = [];
  for (const id of ["decode", "prefill"]) setText(byId(id), "–");
  for (const id of ["speed-line", "speed-area"]) byId(id).removeAttribute("points");
  setText(byId("device"), engine.device);
  showMemory(engine);
}

// `status` is null while the server does not answer. A first survey waits for the engine's step to end.
export function showPanel(status) {
  byId("engine").hidden = !status?.engine;
  byId("no-engine").hidden = Boolean(status?.engine);
  if (!status?.engine) {
    previous = null; // what answers next may be another server, even one started in the same second
    return;
  }

  const { running, waiting, drafted, accepted } = status.engine;
  const before = previous?.started === status.started ? previous : null; // the server may have restarted
  previous = status;
  if (!before) begin(status);
  setText(byId("requests"), `${running} running${waiting ? `, ${waiting} waiting` : ""}`);
  setText(byId("drafts"), percent(accepted, drafted));
  byId("speed").classList.toggle("idle", running === 0);
  byId("experts").hidden = !status.survey?.tiers;
  if (status.survey) showSpeed(status.survey, before?.survey);
  if (status.survey?.tiers) showExperts(status);
}
