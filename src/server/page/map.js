// The map of experts: a row for each layer that has them, a column for each expert, a colour for each tier.
import { byId, count, setText } from "./dom.js";

const [canvas, caption] = ["map", "cell"].map(byId);
const LEAST_ROW_PX = 4;
const MOST_ROW_PX = 24;

let shown = null; // the argument of showMap()
let pointed = null; // {x, y}, as shares of the canvas

function draw() {
  if (!shown || !canvas.clientWidth) return;
  const { layers, experts, tiers } = shown;
  const rowPx = Math.min(Math.max((2.5 * canvas.clientWidth) / experts, LEAST_ROW_PX), MOST_ROW_PX);
  const row = Math.round(rowPx * devicePixelRatio);
  canvas.width = Math.max(Math.round(canvas.clientWidth * devicePixelRatio), experts);
  canvas.height = layers * row;

  // Edges fall on whole pixels, since a cell can be as narrow as one. Cells that have room get a gap.
  const edge = (expert) => Math.round((expert * canvas.width) / experts);
  const gap = (size) => (size < 3 ? 0 : Math.ceil(Math.min(size, row) / 12));
  const [gapX, gapY] = [gap(canvas.width / experts - 1), gap(row)];
  const style = getComputedStyle(canvas);
  const pen = canvas.getContext("2d");
  for (const tier of "012") {
    pen.fillStyle = style.getPropertyValue(`--tier-${tier}`);
    for (let cell = tiers.indexOf(tier); cell >= 0; cell = tiers.indexOf(tier, cell + 1)) {
      const [x, y] = [cell % experts, Math.floor(cell / experts)];
      pen.fillRect(edge(x), y * row, edge(x + 1) - edge(x) - gapX, row - gapY);
    }
  }
}

function describe() {
  if (!shown) return;
  const { firstLayer, layers, experts, tiers, names } = shown;
  let text = `Layers ${firstLayer} to ${firstLayer + layers - 1} down, ${count(experts)} experts across`;
  if (pointed) {
    const index = (share, size) => Math.min(Math.max(Math.floor(share * size), 0), size - 1);
    const [x, y] = [index(pointed.x, experts), index(pointed.y, layers)];
    text = `Layer ${firstLayer + y}, expert ${x}: ${names[tiers[y * experts + x]]}`;
  }
  setText(caption, text);
}

// Takes {firstLayer, layers, experts, tiers, names}. Each cell is a digit of `tiers`, and indexes `names`.
export function showMap(map) {
  const changed = map.tiers !== shown?.tiers || map.experts !== shown.experts;
  shown = map;
  if (changed) draw();
  describe();
}

export function startMap() {
  canvas.onpointerdown = canvas.onpointermove = (event) => {
    pointed = { x: event.offsetX / canvas.clientWidth, y: event.offsetY / canvas.clientHeight };
    describe();
  };
  canvas.onmouseleave = () => {
    pointed = null;
    describe();
  };
  new ResizeObserver(draw).observe(caption); // it has the canvas's width, and drawing does not resize it
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
}
