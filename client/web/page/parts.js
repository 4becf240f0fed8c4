// Small pieces that several views use.

import { repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { clock, jobColour, number, sum } from "./format.js";

export const STATES = ["succeeded", "failed", "lost", "cancelled", "running", "queued", "held"];
export const finished = (counts) => sum(STATES.slice(0, 4).map((state) => counts[state]));

export const jobAddress = (id, task) => `#/job/${id}${task == null ? "" : `.${task}`}`;
export const nodeAddress = (name) => `#/node/${encodeURIComponent(name)}`;
export const nodeLink = (name) => name && h("a", { href: nodeAddress(name) }, name);
export const swatch = (colour) => h("i.swatch", { style: `background: ${colour}` });
export const jobLabel = (job) => [swatch(jobColour(job.id)), h("span.id", job.id), h("bdi", job.name)];
export const jobLink = (job, task) =>
  h("a.job", { href: jobAddress(job.id, task), title: job.name }, jobLabel(job));
export const state = (text) =>
  h("span.state", { "data-state": text.split(",").at(-1) }, text.replaceAll(",", ", "));
export const empty = (text) => h("p.empty", prose(text));
export const fields = (pairs) =>
  h(
    "dl",
    pairs.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

/** covey's messages put commands between backticks. */
export const prose = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));
export const sentence = (text) =>
  prose(text.replace(/^(it|the|this|there|no|only) /, (word) => word[0].toUpperCase() + word.slice(1)));

export const card = (title, tools, ...body) =>
  h("section.card", h(".head", h("h2", title), h(".tools", tools)), body);

/** Columns are [heading, class]. */
export function table(columns, rows) {
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        columns.map(([heading, kind]) => h(`th.${kind}`, heading)),
      ),
    ),
    h(
      "tbody",
      rows.map(([attributes, ...cells]) =>
        h(
          "tr",
          attributes,
          cells.map((cell, at) => h(`td.${columns[at][1]}`, cell)),
        ),
      ),
    ),
  );
}

export function progress(counts) {
  const present = STATES.filter((name) => counts[name]);
  const title = present.map((name) => `${number(counts[name])} ${name}`).join(", ");
  const parts = present.map((name) => h("i", { "data-state": name, style: `flex-grow: ${counts[name]}` }));
  return h(".progress", { title, role: "img", "aria-label": title }, parts);
}

/** Buttons of which one is pressed. Choices are [value, label]. */
export function switcher(choices, chosen, onChoice) {
  const buttons = choices.map(([value, label]) => {
    const onclick = ({ target }) => {
      for (const button of buttons) button.ariaPressed = String(button === target);
      onChoice(value);
    };
    return h("button", { onclick, "aria-pressed": String(value === chosen) }, label);
  });
  return h(".switcher", buttons);
}

/** A place for one view's error, which stands above whatever it showed last. The header tells of 0 and 401. */
export function notice() {
  const element = h("p.notice");
  return [
    element,
    (error) => fill(element, error?.status > 0 && error.status !== 401 && sentence(error.message)),
  ];
}

export function eventList(events) {
  const about = (event) => (event.job ? jobAddress(event.job) : event.node && nodeAddress(event.node));
  const rows = events
    .toReversed()
    .map((event) =>
      h(
        "li",
        { "data-state": event.kind },
        h("time", clock(event.time)),
        h("a", { href: about(event) }, event.text),
      ),
    );
  return rows.length ? h("ol.events", rows) : empty("Nothing has happened yet.");
}

export function eventsCard(signal) {
  const list = h(".scroll");
  repeat(
    signal,
    3,
    async (ask) => fill(list, eventList(await ask("events"))),
    () => {},
  );
  return card("Events", [], list);
}
