// Every node's sockets and cores, coloured by job. The canvas is only as large as what is in view.

import { cluster } from "./api.js";
import { fill, h, hideTip, onReshape, plain, showTip, surface } from "./dom.js";
import { jobColour, number, plural, size } from "./format.js";
import { CELLS, LABELLED, arrange, eachCpu, fit, locate } from "./layout.js";
import { fields, jobAddress, jobLabel, nodeAddress, state } from "./parts.js";

const WITHHELD = -1;
const FAINT = 0.16;
const trouble = (node) =>
  node.state === "alive" ? null : /dead|refused|unhealthy/.test(node.state) ? "bad" : "warn";
const isAway = (node) => /dead|left|refused/.test(node.state);
const byName = new Intl.Collator("en", { numeric: true }).compare;

export class CoreMap {
  /** `wanted` picks the nodes. With `focus`, all other jobs are faint. */
  constructor(signal, { height, largest = 24, wanted = () => true, focus = null }) {
    Object.assign(this, { room: height, largest, wanted, focus, pointed: null, cell: null, nodes: [] });
    this.canvas = h("canvas", { role: "img" });
    this.sheet = h(".sheet", this.canvas);
    this.element = h(".map", { style: `max-height: ${height}px`, onscroll: () => this.draw() }, this.sheet);
    this.zoomOut = h("button", { onclick: () => this.zoom(-1), "aria-label": "Zoom out" }, "−");
    this.zoomIn = h("button", { onclick: () => this.zoom(1), "aria-label": "Zoom in" }, "+");
    this.controls = h(
      ".switcher",
      this.zoomOut,
      h("button", { onclick: () => this.zoom(0) }, "Fit"),
      this.zoomIn,
    );
    this.canvas.onpointermove = (event) => this.point(event);
    this.canvas.onpointerleave = () => this.point(null);
    this.canvas.onclick = (event) => (location.hash = this.address(this.at(event)) ?? location.hash);
    onReshape(this.element, signal, () => this.place());
    cluster.follow(signal, () => cluster.map !== this.map && this.update());
  }

  update() {
    this.map = cluster.map;
    this.nodes = this.map.nodes.filter(this.wanted).sort((a, b) => byName(a.name, b.name));
    this.canvas.ariaLabel = `A map of ${plural(this.nodes.length, "node")}`;
    this.place();
  }

  zoom(step) {
    const scrolled = this.element.scrollTop / (this.layout.height || 1);
    this.cell = step ? CELLS[CELLS.indexOf(this.layout.cell) + step] : null;
    this.place();
    this.element.scrollTop = scrolled * this.layout.height;
  }

  highlight(job) {
    if (job === this.pointed) return;
    this.pointed = job;
    this.draw();
  }

  place() {
    const width = this.sheet.clientWidth - 4;
    if (width <= 0 || !this.map) return;
    const { shapes } = this.map;
    this.layout = this.cell
      ? arrange(this.nodes, shapes, this.cell, width)
      : fit(this.nodes, shapes, width, this.room - 4, this.largest);
    this.sheet.style.height = `${this.layout.height + 4}px`;
    this.zoomOut.disabled = this.layout.cell === CELLS[0];
    this.zoomIn.disabled = this.layout.cell === CELLS.at(-1);
    this.draw();
  }

  draw() {
    if (!this.layout) return;
    const { scrollTop: top, clientHeight: height } = this.element;
    const [pen, colour] = surface(
      this.canvas,
      this.sheet.clientWidth,
      Math.min(height, this.layout.height + 4),
    );
    const inView = this.layout.tiles.filter(
      (tile) => tile.y + tile.height + 4 > top && tile.y < top + height,
    );
    pen.translate(2, 2 - Math.round(top));
    const labelled = this.layout.cell >= LABELLED;
    if (labelled) for (const tile of inView) drawFrame(pen, colour, tile);
    drawCpus(pen, colour, inView, this.pointed ?? this.focus);
    if (!labelled) for (const tile of inView) drawOutline(pen, colour, tile);
    if (this.pointer) this.point(this.pointer);
  }

  at(event) {
    const box = this.sheet.getBoundingClientRect();
    return this.layout
      ? locate(this.layout, event.clientX - box.left - 2, event.clientY - box.top - 2)
      : null;
  }

  /** A small core is too hard to hit, so there a click means its node. */
  address(spot) {
    if (!spot) return null;
    return spot.job > 0 && this.layout.cell >= LABELLED
      ? jobAddress(spot.job)
      : nodeAddress(spot.tile.node.name);
  }

  point(event) {
    this.pointer = event;
    const spot = event && this.at(event);
    this.canvas.classList.toggle("pointing", Boolean(spot));
    if (spot) showTip(event, describe(spot));
    else hideTip();
    if (this.layout?.cell >= LABELLED) this.highlight(spot?.job > 0 ? spot.job : null);
  }
}

/** Rectangles are gathered by colour, since changing the colour is what costs. */
function drawCpus(pen, colour, tiles, focus) {
  const batches = new Map();
  const add = (job, faint, ...box) => {
    const key = job * 2 + faint;
    if (!batches.has(key)) batches.set(key, { job, faint, boxes: [] });
    batches.get(key).boxes.push(box);
  };
  for (const tile of tiles) {
    const { side } = tile;
    const away = isAway(tile.node);
    const [gap, round] = [side >= 9 ? 1 : 0, side >= 9 ? side / 5 : 0];
    eachCpu(tile, (core, thread, job, share) => {
      const threads = core.cpus.length;
      const edge = (at) => Math.round((at * (side + gap)) / threads);
      const [x, y, width] = [
        tile.x + core.x + edge(thread),
        tile.y + core.y,
        edge(thread + 1) - edge(thread) - gap,
      ];
      const [left, right] = [thread === 0 ? round : 0, thread === threads - 1 ? round : 0];
      const corners = round && [left, right, right, left];
      const unused = job > 0 ? Math.min(side - 1, Math.round(side * Math.max(0, 1 - share / 1000))) : side;
      if (!width) return; // At the smallest size, one thread stands for its core.
      if (unused) add(0, job === WITHHELD, x, y, width, unused, corners);
      if (job > 0)
        add(job, away || (focus !== null && job !== focus), x, y + unused, width, side - unused, corners);
    });
  }
  for (const { job, faint, boxes } of batches.values()) {
    pen.fillStyle = job ? jobColour(job) : colour("free");
    pen.globalAlpha = faint ? (job ? FAINT : 0.3) : 1;
    for (const [x, y, width, height, corners] of boxes) {
      if (!corners) pen.fillRect(x, y, width, height);
      else {
        pen.beginPath();
        pen.roundRect(x, y, width, height, corners);
        pen.fill();
      }
    }
  }
  pen.globalAlpha = 1;
}

function drawFrame(pen, colour, { node, x, y, width, height }) {
  const ill = trouble(node);
  pen.beginPath();
  pen.roundRect(x + 0.5, y + 0.5, width - 1, height - 1, 7);
  pen.fillStyle = colour("well");
  pen.strokeStyle = colour(ill ?? "line");
  pen.fill();
  pen.stroke();
  const inner = width - 16;
  const role = { worker: "", coordinator: inner < 150 ? "★" : "★ coordinator" }[node.role] ?? node.role;
  const note = ill ? node.state.split(",").at(-1) : role === "voter" && inner < 150 ? "" : role;
  pen.fillStyle = colour(ill ?? "quiet");
  pen.textAlign = "right";
  pen.fillText(note, x + width - 8, y + 18);
  pen.fillStyle = colour("text");
  pen.textAlign = "left";
  pen.fillText(shortened(pen, plain(node.name), inner - pen.measureText(note).width - 4), x + 8, y + 18);
  if (!node.load || isAway(node)) return;
  const part = (cpus) => Math.min(inner, (inner * cpus) / (node.load.cpus || 1));
  const { cpus_busy: busy, cpus_outside: outside } = node.load;
  for (const [name, length] of [
    ["free", inner],
    ["outside", part(busy + outside)],
    ["busy", part(busy)],
  ]) {
    pen.fillStyle = colour(name);
    pen.fillRect(x + 8, y + height - 10, length, 3);
  }
}

/** Keeps the end of a name too, which is where hosts differ. */
function shortened(pen, text, width) {
  let shown = text;
  for (let kept = Math.min(text.length, 40) >> 1; kept > 0 && pen.measureText(shown).width > width; kept--) {
    shown = `${text.slice(0, kept)}…${text.slice(-kept)}`;
  }
  return shown;
}

function drawOutline(pen, colour, { node, x, y, width, height }) {
  const ill = trouble(node);
  if (!ill && node.runs) return;
  // The card's colour sets the outline off from jobs of a like colour.
  for (const [name, lineWidth] of [
    ["card", 5],
    [ill ?? "quiet", 2],
  ]) {
    Object.assign(pen, { strokeStyle: colour(name), lineWidth }).strokeRect(x, y, width, height);
  }
}

function describe({ tile: { node }, core, cpu, job, share }) {
  const load = node.load;
  const use = job > 0 ? jobLabel(cluster.jobs.get(job)) : job === WITHHELD ? "not offered to tasks" : "free";
  return [
    h(".row", h("b", node.name), state(node.state)),
    node.reason && h("p", node.reason),
    core && h(".job", use, job > 0 && share < 1000 && h("span.quiet", `${share / 10}% reserved`)),
    fields([
      ...(core ? [["CPU", `${cpu}, on socket ${core.socket}, core ${core.core}`]] : []),
      ...(load ? loadFields(load) : [["role", node.role]]),
    ]),
  ];
}

export function loadFields(load) {
  return [
    [
      "reserved",
      `${number(load.cpus_reserved)} of ${number(load.cpus)} CPUs, ${size(load.memory_reserved)} of ${size(load.memory)}`,
    ],
    ["in use", `${number(load.cpus_busy)} CPUs, ${size(load.memory_used)}`],
    ["outside covey", `${number(load.cpus_outside)} CPUs`],
  ];
}

/** Says what the colours and marks mean, and how fresh they are. */
export function mapKey(signal) {
  const key = h(".key");
  const entry = (kind, text) => h("span", h(`i.swatch.${kind}`), text);
  cluster.follow(signal, ({ map_rest: rest }) =>
    fill(
      key,
      entry("free", "free"),
      entry("busy", "measured load"),
      entry("ill", "in trouble"),
      h(
        "span.end",
        "A block is a socket, a square a core, and its halves are threads.",
        rest > 2 && ` Updated every ${Math.round(rest)}s.`,
      ),
    ),
  );
  return key;
}
