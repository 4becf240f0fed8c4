// One job: how far it is, why, its tasks along a timeline, and their output.

import { call, cluster, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { clock, duration, jobColour, number, size } from "./format.js";
import { holds } from "./layout.js";
import { LogView } from "./log.js";
import { CoreMap } from "./map.js";
import {
  STATES,
  card,
  eventList,
  fields,
  jobAddress,
  nodeLink,
  notice,
  progress,
  sentence,
  state,
  swatch,
  table,
} from "./parts.js";

const SHOWN_ELSEWHERE = ["job", "name", "state", "tasks", "submitted", "started", "ended", "time"];

export function jobView(signal, id, index) {
  const [title, actions, summary, details, events, tasks] = [
    h("h1"),
    h(".tools"),
    h(".body"),
    h(".body"),
    h("div"),
    h(".scroll.tasks"),
  ];
  const [trouble, onError] = notice();
  const [refused, onRefusal] = notice();
  const log = new LogView(signal, id);
  const map = new CoreMap(signal, { height: 260, largest: 11, wanted: (node) => holds(node, id), focus: id });
  const place = card("Running on", map.controls, map.element);
  cluster.follow(signal, () => (place.hidden = !map.nodes.length));
  let [job, page, toldOf] = [null, { index }, null];

  function select(task) {
    index = task;
    history.replaceState(null, "", jobAddress(id, index));
    show();
  }
  const pager = new Pager((wanted) => refresh((page = wanted)));

  function show() {
    const shown = index ?? job.tasks[0]?.index;
    fill(title, swatch(jobColour(id)), h("span.id", id), h("bdi", job.name), state(job.state));
    fill(actions, job.mine && buttons(job));
    fill(
      summary,
      h("p.why", sentence(job.why)),
      reasons(job),
      progress(job.counts),
      tally(job.counts),
      lifetime(job),
    );
    fill(details, fields(job.fields.filter(([name]) => !SHOWN_ELSEWHERE.includes(name))));
    fill(tasks, timeline(job, shown));
    pager.show(job);
    if (shown != null) log.show(shown);
    content.hidden = false;
  }

  async function step(ask) {
    const jumped = page.index;
    job = await ask("job", { id, ...page });
    page = { from: job.from };
    if (jumped == null) show();
    else {
      select((job.tasks.find((task) => task.index >= jumped) ?? job.tasks.at(-1))?.index);
      const row = tasks.querySelector("[aria-selected=true]");
      tasks.scrollTop = (row?.offsetTop ?? 0) - tasks.clientHeight / 2;
    }
    // Finding one job's events is a search, so it waits for a sign that there are new ones.
    const sign = `${job.state} ${job.counts.lost}`;
    if (sign !== toldOf) {
      const found = await ask("events", { job: id });
      fill(events, found.length > 0 && eventList(found));
      toldOf = sign;
    }
    return job.ended === null ? 1 : 5;
  }

  tasks.onclick = ({ target }) => {
    const row = target.closest("[data-task]");
    if (row && !target.closest("a")) select(Number(row.dataset.task));
  };
  actions.onclick = async ({
    target: {
      dataset: { action },
    },
  }) => {
    if (!action || (action === "cancel" && !confirm(`Cancel job ${id}? Its running tasks are ended.`)))
      return;
    await call("control", { job: id, action }, { method: "POST" }).then(() => onRefusal(null), onRefusal);
    refresh();
  };

  const content = h(
    ".split.top",
    { hidden: true },
    h(".stack", h("section.card", summary), card("Timeline", pager.element, tasks), log.element),
    h(".stack", card("Details", [], details, events), place),
  );
  const refresh = repeat(signal, 2, step, onError);
  return [h(".title", title, actions), trouble, refused, content];
}

function buttons({ counts, ended }) {
  const offered = [
    ["hold", "Hold", counts.queued],
    ["release", "Release", counts.held],
    ["retry", "Retry", counts.failed + counts.cancelled],
    ["cancel", "Cancel", ended === null],
  ];
  // Each keeps its place, so that an update cannot put another under the pointer.
  return offered.map(([action, label, possible]) =>
    h("button", { "data-action": action, disabled: !possible }, label),
  );
}

function reasons(job) {
  const rows = job.reasons.map(([nodes, why]) => h("li", nodes, h("b", why)));
  if (job.more_reasons)
    rows.push(h("li.quiet", sentence(`and ${number(job.more_reasons)} more: see \`covey why ${job.id}\``)));
  for (const other of job.waiting_for.slice(0, 5))
    rows.push(h("li", h("a", { href: jobAddress(other) }, `job ${other}`)));
  return h("ul.reasons", rows);
}

function tally(counts) {
  const entry = (name) =>
    h("span", { "data-state": name }, h("i.swatch"), h("b", number(counts[name])), name);
  return h(".key", STATES.filter((name) => counts[name]).map(entry));
}

function lifetime({ submitted, started, ended }) {
  const now = cluster.now();
  const moment = (label, time) =>
    h(".moment", { "data-due": time === null }, h("h2", label), time === null ? "–" : clock(time));
  const between = (label, from, to) => h(".between", from !== null && `${label} ${duration(to - from)}`);
  return h(
    ".lifetime",
    moment("Submitted", submitted),
    between((started ?? ended) ? "waited" : "waiting", submitted, started ?? ended ?? now),
    moment("Started", started),
    between(ended ? "ran" : "running", started, ended ?? now),
    moment("Ended", ended),
  );
}

function timeline({ tasks }, selected) {
  const end = (task) =>
    task.ended ?? (["running", "lost"].includes(task.state) ? cluster.now() : task.started);
  const begun = tasks.filter((task) => task.started !== null);
  const [first, last] = [Math.min(...begun.map((task) => task.started)), Math.max(...begun.map(end))];
  const percent = (seconds) => `${((100 * seconds) / (last - first || 1)).toFixed(2)}%`;
  const bar = (task) =>
    h(
      ".track",
      h("i", {
        "data-state": task.state,
        style: `left: ${percent(task.started - first)}; width: ${percent(end(task) - task.started)}`,
        title: `started ${clock(task.started)} on CPUs ${task.cpus}${task.cpu_seconds === null ? "" : `, ${duration(task.cpu_seconds)} of CPU time`}`,
      }),
    );
  const text = (value) => value && h("span", { title: value }, value);
  const columns = [
    [
      "Task",
      "number",
      (task) => h("button.bare", { "aria-label": `Output of task ${task.index}` }, task.index),
    ],
    tasks.some((task) => task.item) && ["Item", "clipped", (task) => text(task.item)],
    [
      "State",
      "short",
      (task) => [state(task.state), task.attempt > 1 && h("span.quiet", ` try ${task.attempt}`)],
    ],
    ["Node", "short", (task) => nodeLink(task.node)],
    [
      begun.length > 0 && h(".row", h("span", clock(first)), h("span", clock(last))),
      "wide",
      (task) => task.started !== null && bar(task),
    ],
    ["Time", "number", (task) => task.started !== null && duration(end(task) - task.started)],
    ["Memory", "number", (task) => task.peak_memory_bytes !== null && size(task.peak_memory_bytes)],
    tasks.some((task) => task.reason) && ["Reason", "clipped", (task) => text(task.reason)],
  ].filter(Boolean);
  const attributes = (task) => ({
    "data-task": task.index,
    "aria-selected": String(task.index === selected),
  });
  return table(
    columns,
    tasks.map((task) => [attributes(task), ...columns.map(([, , cell]) => cell(task))]),
  );
}

/** Moves among the tasks of an array of any size. */
class Pager {
  constructor(go) {
    const button = (label, wanted, name) =>
      h("button", { onclick: () => go(wanted(this.job)), "aria-label": name }, label);
    const onchange = ({ target }) =>
      /^\d{1,10}$/.test(target.value.trim()) && go({ index: Number(target.value) });
    this.range = h("span.quiet");
    this.failure = button("First failure", (job) => ({ index: job.first_failure }));
    this.running = button("Running", (job) => ({ index: job.first_running }));
    this.back = button("‹", (job) => ({ from: job.from - job.page }), "Previous tasks");
    this.onward = button("›", (job) => ({ from: job.from + job.page }), "Next tasks");
    this.paging = h(
      ".tools",
      this.running,
      h("input.narrow", {
        placeholder: "Go to task",
        "aria-label": "Go to task",
        inputmode: "numeric",
        onchange,
      }),
      h(".switcher", this.back, this.onward),
    );
    this.element = [this.range, this.failure, this.paging];
  }

  show(job) {
    this.job = job;
    this.paging.hidden = job.size <= job.page;
    this.failure.hidden = job.first_failure === null || job.size === 1;
    this.running.hidden = job.first_running === null;
    [this.back.disabled, this.onward.disabled] = [!job.from, job.from + job.page >= job.size];
    fill(
      this.range,
      job.size > job.page &&
        `${number(job.from + 1)}–${number(job.from + job.tasks.length)} of ${number(job.size)}`,
    );
  }
}
