// The whole cluster on one page.

import { cluster } from "./api.js";
import { chartCard } from "./chart.js";
import { fill, h } from "./dom.js";
import { brief, number, plural, size } from "./format.js";
import { CoreMap, mapKey } from "./map.js";
import { card, empty, eventsCard, jobLink, switcher, table } from "./parts.js";
import { queueCard } from "./queue.js";

const RUNNING_ROWS = 100;
const SPANS = [
  [300, "5m"],
  [3600, "1h"],
  [86400, "24h"],
];

export function overview(signal) {
  const figures = h(".figures");
  cluster.follow(signal, (picture) => fill(figures, headlines(picture)));
  const onSpan = (span) => cluster.refresh((cluster.span = span));
  const charts = [
    chartCard(signal, "CPUs", {
      series: [
        ["cpus_reserved", "reserved", "accent"],
        ["cpus_busy", "in use", "busy"],
        ["cpus_outside", "outside covey", "outside"],
      ],
      capacity: "cpus",
      format: number,
      axis: brief,
    }),
    chartCard(signal, "Memory", {
      series: [
        ["memory_reserved", "reserved", "accent"],
        ["memory_used", "in use", "busy"],
      ],
      capacity: "memory",
      format: size,
    }),
    chartCard(signal, "Queued tasks", {
      series: [["queued", "queued", "warn"]],
      format: number,
      axis: brief,
    }),
  ];
  charts[2].querySelector(".tools").append(switcher(SPANS, cluster.span, onSpan));
  return [
    figures,
    h(".split", nodesAndJobs(signal)),
    h(".charts", charts),
    h(".split", queueCard(signal), eventsCard(signal)),
  ];
}

function headlines({ load, totals }) {
  const figure = (label, value, whole, note, fraction) =>
    h(
      ".figure",
      h("h2", label),
      h("p.value", value ?? "–", whole && h("small", ` / ${whole}`)),
      h("p.quiet", note || "\u00a0"),
      fraction >= 0 && h(".meter", h("i", { style: `width: ${Math.min(100, 100 * fraction).toFixed(1)}%` })),
    );
  const { nodes } = cluster.map;
  const ill = Map.groupBy(
    nodes.filter((node) => node.state !== "alive"),
    (node) => node.state.split(",").at(-1),
  );
  const illness = [...ill].map(([state, members]) => `${number(members.length)} ${state}`).join(", ");
  const alive = nodes.filter((node) => node.state.startsWith("alive")).length;
  const tasks = totals?.tasks;
  return [
    figure("Nodes alive", number(alive), number(nodes.length), illness || (alive ? "all well" : "")),
    load
      ? [
          figure(
            "CPUs reserved",
            number(load.cpus_reserved),
            number(load.cpus),
            `${number(load.cpus_busy)} in use`,
            load.cpus_reserved / load.cpus,
          ),
          figure(
            "Memory reserved",
            size(load.memory_reserved),
            size(load.memory),
            `${size(load.memory_used)} in use`,
            load.memory_reserved / load.memory,
          ),
        ]
      : [figure("CPUs reserved"), figure("Memory reserved")],
    figure(
      "Tasks running",
      tasks && number(tasks.running),
      null,
      tasks && `in ${plural(cluster.map.jobs.length, "job")}`,
    ),
    figure(
      "Tasks queued",
      tasks && number(tasks.queued),
      null,
      tasks && `${number(tasks.held)} held, ${plural(totals.jobs, "unfinished job")}`,
    ),
  ];
}

function nodesAndJobs(signal) {
  const filter = h("input", {
    type: "search",
    placeholder: "Filter by name or state",
    "aria-label": "Filter nodes",
  });
  const wanted = (node) => {
    const about = `${node.name} ${node.state} ${node.role}`.toLowerCase();
    return filter.value
      .toLowerCase()
      .split(/\s+/)
      .every((word) => about.includes(word));
  };
  const map = new CoreMap(signal, { height: Math.max(320, Math.min(640, innerHeight - 380)), wanted });
  filter.oninput = () => map.update();

  const running = h(".scroll.running");
  const point = ({ target }) => map.highlight(Number(target.closest("[data-job]")?.dataset.job) || null);
  for (const kind of ["pointerover", "focusin"]) running.addEventListener(kind, point);
  for (const kind of ["pointerleave", "focusout"]) running.addEventListener(kind, () => map.highlight(null));
  cluster.follow(signal, () => fill(running, runningJobs(cluster.map.jobs)));
  return [card("Nodes", [filter, map.controls], map.element, mapKey(signal)), card("Running", [], running)];
}

function runningJobs(jobs) {
  if (!jobs.length) return empty("Nothing is running. Try `covey run hostname`.");
  const rows = jobs.slice(0, RUNNING_ROWS).map((job) => [
    {
      "data-job": job.id,
      title: `${job.user}: ${plural(job.tasks, "task")} on ${plural(job.nodes, "node")}`,
    },
    jobLink(job),
    number(job.tasks),
    number(job.cpus),
  ]);
  const rest = jobs.length - rows.length;
  return [
    table(
      [
        ["Job", "wide"],
        ["Tasks", "number"],
        ["CPUs", "number"],
      ],
      rows,
    ),
    rest > 0 && empty(`and ${plural(rest, "smaller job")}`),
  ];
}
