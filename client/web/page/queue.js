// The list of jobs, a page at a time.

import { cluster, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { clock, duration, number, sum } from "./format.js";
import { card, empty, finished, jobLink, notice, progress, state, switcher, table } from "./parts.js";

const COLUMNS = [
  ["Job", "wide"],
  ["User", "short"],
  ["State", "short"],
  ["Tasks", "bar"],
  ["Done", "number"],
  ["Submitted", "number"],
  ["Time", "number"],
];

// The choices outlive the view, so that going back from a job returns to the same page.
const chosen = { which: "unfinished", newest: false, user: "", name: "", pages: [] };

export function queueCard(signal) {
  const list = h(".scroll.queue");
  const [trouble, onError] = notice();
  let last;
  const turn = (change) => {
    Object.assign(chosen, { pages: [] }, change);
    order.textContent = chosen.newest ? "Newest first" : "Oldest first";
    refresh();
  };
  const filter = (key, placeholder) => {
    const oninput = ({ target }) => turn({ [key]: target.value.trim() });
    return h("input.narrow", {
      type: "search",
      placeholder,
      "aria-label": placeholder,
      value: chosen[key],
      oninput,
    });
  };
  const order = h("button", { onclick: () => turn({ newest: !chosen.newest }) });
  const back = h(
    "button",
    { onclick: () => turn({ pages: chosen.pages.slice(0, -1) }), "aria-label": "Previous jobs" },
    "‹",
  );
  const onward = h(
    "button",
    { onclick: () => turn({ pages: [...new Set([...chosen.pages, last])] }), "aria-label": "Next jobs" },
    "›",
  );

  async function step(ask) {
    const { which, newest, user, name, pages } = chosen;
    const page = await ask("jobs", { which, user, name, newest: newest ? 1 : null, after: pages.at(-1) });
    last = page.jobs.at(-1)?.id;
    [back.disabled, onward.disabled] = [!pages.length, !page.more];
    const nothing =
      user || name
        ? "No job matches. Names must match in full."
        : `No ${pages.length ? "more " : ""}${which} jobs.`;
    fill(list, page.jobs.length ? table(COLUMNS, page.jobs.map(row)) : empty(nothing));
    // The coordinator looks through the queue for each page, and through the history for a filter.
    return Math.max(
      1 + (cluster.picture?.totals?.jobs ?? 0) / 25000,
      which === "ended" && (user || name) ? 10 : 0,
    );
  }

  const refresh = repeat(signal, 2, step, onError);
  order.textContent = chosen.newest ? "Newest first" : "Oldest first";
  const kinds = switcher(
    [
      ["unfinished", "Queue"],
      ["ended", "Ended"],
    ],
    chosen.which,
    (which) => turn({ which, newest: which === "ended" }),
  );
  const tools = [
    kinds,
    filter("user", "User"),
    filter("name", "Job name"),
    order,
    h(".switcher", back, onward),
  ];
  return card("Jobs", tools, trouble, list);
}

function row(job) {
  const since = job.started ?? job.submitted;
  const time =
    job.started === null && job.ended !== null ? "" : duration((job.ended ?? cluster.now()) - since);
  return [
    {},
    jobLink(job),
    job.user,
    state(job.state),
    progress(job.counts),
    [number(finished(job.counts)), h("span.quiet", ` / ${number(sum(Object.values(job.counts)))}`)],
    clock(job.submitted),
    job.started === null ? h("span.quiet", { title: "waiting" }, time) : time,
  ];
}
