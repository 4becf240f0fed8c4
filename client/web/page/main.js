// The frame around the views: signing in, addresses, the header and the theme.

import { cluster, signIn } from "./api.js";
import { fill, h, hideTip, plain } from "./dom.js";
import { duration } from "./format.js";
import { jobView } from "./job.js";
import { nodeView } from "./node.js";
import { overview } from "./overview.js";
import { jobAddress, nodeAddress, nodeLink, sentence, state } from "./parts.js";
import { queueCard } from "./queue.js";

const PROBLEMS_SHOWN = 3;
const LATE_S = 4;
const byId = (id) => document.getElementById(id);
let leaving = new AbortController();

function view(signal) {
  const [, id, task] = location.hash.match(/^#\/job\/(\d{1,15})(?:\.(\d{1,10}))?$/) ?? [];
  if (id) return [`job ${id}`, jobView(signal, Number(id), task && Number(task))];
  const name = new URLSearchParams(location.hash.replace("#/node/", "node=")).get("node");
  if (name) return [name, nodeView(signal, name)];
  if (location.hash === "#/jobs") return ["jobs", [h(".whole", queueCard(signal))]];
  return ["cluster", overview(signal)];
}

async function route() {
  const [, token] = location.hash.match(/^#token=(.*)/) ?? [];
  if (token !== undefined) {
    history.replaceState(null, "", "#/");
    await signIn(token);
    cluster.refresh?.();
  }
  leaving.abort();
  leaving = new AbortController();
  hideTip();
  const [title, elements] = view(leaving.signal);
  document.title = `${plain(title)} · covey`;
  document.querySelector("main").replaceChildren(...elements);
  const section = location.hash.startsWith("#/job") ? "#/jobs" : "#/";
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === section ? "page" : null;
  scrollTo(0, 0);
}

function showHeader() {
  const { picture, refusal } = cluster;
  const status = picture?.status;
  const late = picture && (picture.error || picture.overdue > LATE_S || (status && !status.coordinator));
  const [mood, word] = refusal ? ["down", "disconnected"] : late ? ["degraded", "waiting"] : ["ok", "live"];
  fill(byId("live"), h("span.state", { "data-state": mood }, word));
  fill(
    byId("cluster"),
    status &&
      !refusal && [
        h("b", status.cluster),
        state(status.health),
        h("span.quiet", "coordinator ", nodeLink(status.coordinator) ?? "none"),
      ],
  );
  const problems = refusal
    ? [refusal.message]
    : [...new Set([picture.error, ...(status?.problems ?? [])])].filter(Boolean);
  if (!refusal && picture.overdue > LATE_S) {
    problems.unshift(
      `no news for ${duration(Math.round(picture.overdue))}, so this may be out of date. It catches up by itself`,
    );
  }
  const rest = problems.length - PROBLEMS_SHOWN;
  fill(
    byId("problems"),
    problems.slice(0, PROBLEMS_SHOWN).map((problem) => h("p", sentence(problem))),
    rest > 0 && h("p", sentence(`and ${rest} more: see \`covey status\``)),
  );
  document.body.dataset.mood =
    refusal?.status === 401 ? "out" : refusal || status?.health === "down" ? "down" : "ok";
}

function applyTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = localStorage.getItem("covey-theme") ?? (dark ? "dark" : "light");
  dispatchEvent(new Event("theme"));
}

byId("theme").onclick = () => {
  localStorage.setItem("covey-theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
};
byId("jump").onkeydown = ({ key, target }) => {
  const wanted = target.value.trim();
  if (key !== "Enter" || !wanted) return;
  const isJob = /^\d+(\.\d+)?$/.test(wanted);
  location.hash = isJob ? jobAddress(wanted) : nodeAddress(wanted);
  target.value = "";
  target.blur();
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  byId("jump").focus();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", applyTheme);
addEventListener("hashchange", route);
cluster.addEventListener("change", showHeader);

applyTheme();
await route();
cluster.start();
