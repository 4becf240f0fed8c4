// One node: its cores, its tasks and its heartbeat.

import { cluster, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { size } from "./format.js";
import { CoreMap, loadFields } from "./map.js";
import { card, empty, fields, jobLink, notice, sentence, state, table } from "./parts.js";

const COLUMNS = [
  ["Job", "wide"],
  ["Task", "number"],
  ["User", "short"],
  ["CPUs", "clipped"],
  ["Memory", "number"],
];

export function nodeView(signal, name) {
  const [title, summary, tasks, heartbeat] = [h("h1"), h(".body"), h(".scroll"), h(".body")];
  const [trouble, onError] = notice();
  const isThis = (node) => node.name.toLowerCase() === name.toLowerCase();
  const map = new CoreMap(signal, { height: 420, largest: 32, wanted: isThis });

  cluster.follow(signal, () => {
    const node = map.nodes.find((node) => node.runs) ?? map.nodes[0];
    fill(title, h("bdi", node?.name ?? name), node && [state(node.state), h("span.id", node.role)]);
    fill(
      summary,
      node?.reason && h("p.why", sentence(node.reason)),
      node?.load && fields(loadFields(node.load)),
    );
  });

  async function step(ask) {
    const node = await ask("node", { name });
    const rows = node.tasks.map((task) => [
      {},
      jobLink({ id: task.job, name: task.name }, task.index),
      task.index,
      task.user,
      task.cpus + (task.share < 1000 ? ` (${task.share / 10}%)` : ""),
      task.memory ? size(task.memory) : "",
    ]);
    fill(tasks, rows.length ? table(COLUMNS, rows) : empty("Nothing runs here."));
    fill(heartbeat, fields(node.fields));
    content.hidden = false;
  }

  const content = h(
    ".split.top.even",
    { hidden: true },
    h(".stack", card("Cores", map.controls, map.element, summary), card("Tasks", [], tasks)),
    card("Heartbeat", [], heartbeat),
  );
  repeat(signal, 2, step, onError);
  return [h(".title", title), trouble, content];
}
