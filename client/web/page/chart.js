// Load over time.

import { cluster } from "./api.js";
import { h, hideTip, onReshape, showTip, surface } from "./dom.js";
import { clock } from "./format.js";
import { card, fields, swatch } from "./parts.js";

const [HEIGHT, TOP, BOTTOM] = [132, 8, 20];
const STEPS = [60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600];

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [2, 4, 6, 8, 10].find((factor) => factor * unit >= value) * unit;
}

/** Series are [name in the history, label, colour]. `capacity` names the one that sets the scale. */
export function chartCard(signal, title, { series, capacity, format, axis = format }) {
  const canvas = h("canvas", { role: "img", "aria-label": `${title} over time` });
  const box = h(".chart", canvas);
  let pointer = null;

  function draw() {
    const width = box.clientWidth;
    if (!cluster.picture || !width) return;
    const { history, series: names, now, map_rest: rest } = cluster.picture;
    const [pen, colour] = surface(canvas, width, HEIGHT);
    const value = (sample, name) => sample[names.indexOf(name)];
    const highest = (name) => Math.max(0, ...history.map((sample) => value(sample, name)));
    const peak = Math.max(...series.map(([name]) => highest(name)));
    const top = capacity ? Math.max(highest(capacity), peak) || 1 : roundedUp(Math.max(peak, 2));
    // Until there is that much history, what there is fills the chart.
    const span = Math.min(cluster.span, Math.max(120, now - (history[0]?.[0] ?? now)));
    const left = Math.max(pen.measureText(axis(top)).width, pen.measureText(axis(top / 2)).width) + 8;
    const x = (time) => left + (width - left) * (1 - (now - time) / span);
    const y = (amount) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - amount / top);
    drawAxes(pen, colour, { x, y, left, width, top, axis, now, span });

    for (const stretch of unbroken(history, Math.max(45, 6 * rest, (3 * cluster.span) / 300))) {
      for (const [name, , tint] of series) {
        const line = new Path2D();
        for (const sample of stretch) line.lineTo(x(sample[0]), y(value(sample, name)));
        pen.strokeStyle = pen.fillStyle = colour(tint);
        Object.assign(pen, { lineWidth: 1.5, lineJoin: "round", globalAlpha: 1 }).stroke(line);
        line.lineTo(x(stretch.at(-1)[0]), y(0));
        line.lineTo(x(stretch[0][0]), y(0));
        Object.assign(pen, { globalAlpha: 0.13 }).fill(line);
      }
    }

    if (!pointer || !history.length) return;
    const distance = (sample) =>
      Math.abs(x(sample[0]) - pointer.clientX + canvas.getBoundingClientRect().left);
    const nearest = history.reduce((best, sample) => (distance(sample) < distance(best) ? sample : best));
    Object.assign(pen, { globalAlpha: 1, fillStyle: colour("quiet") }).fillRect(
      x(nearest[0]),
      TOP,
      1,
      y(0) - TOP,
    );
    showTip(
      pointer,
      h("b", clock(nearest[0])),
      fields(series.map(([name, label]) => [label, format(value(nearest, name))])),
    );
  }

  canvas.onpointermove = (event) => draw((pointer = event));
  canvas.onpointerleave = () => draw(hideTip((pointer = null)));
  onReshape(box, signal, draw);
  cluster.follow(signal, draw);
  const key = series.map(([, label, tint]) => h("span", swatch(`var(--${tint})`), label));
  return card(title, series.length > 1 && h(".key", key), box);
}

function drawAxes(pen, colour, { x, y, left, width, top, axis, now, span }) {
  pen.textAlign = "right";
  for (const level of [0, top / 2, top]) {
    pen.fillStyle = colour("line");
    pen.fillRect(left, Math.round(y(level)), width - left, 1);
    pen.fillStyle = colour("quiet");
    pen.fillText(level ? axis(level) : "0", left - 8, y(level) + 4);
  }
  pen.textAlign = "center";
  const step = STEPS.find((seconds) => (seconds / span) * (width - left) > 80) ?? 43200;
  for (let time = Math.ceil((now - span) / step) * step; time < now; time += step) {
    if (x(time) < width - 16) pen.fillText(clock(time, false).slice(-5), x(time), HEIGHT - 4);
  }
}

/** No line is drawn across a time of which nothing is known. */
function unbroken(history, longestGap) {
  const stretches = [];
  history.forEach((sample, at) => {
    if (!at || sample[0] - history[at - 1][0] > longestGap) stretches.push([]);
    stretches.at(-1).push(sample);
  });
  return stretches;
}
