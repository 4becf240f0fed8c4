// Where each node, socket, core and CPU lies on the map. No drawing.

export const CELLS = [1, 2, 3, 4, 5, 6, 8, 11, 14, 18, 24, 32]; // a core's side and gap together, in pixels
export const LABELLED = 8; // from this size on, a node has a frame and a name
const WITHOUT_CPUS = [[]];

/** The measures of a node of this shape, with each core's place in it. */
function plan(sockets, cell) {
  const labelled = cell >= LABELLED;
  const [margin, top, bottom] = labelled ? [8, 26, 17] : [0, 0, 0];
  const most = Math.max(1, ...sockets.map((cores) => cores.length));
  const across = Math.min(sockets.length, labelled ? 4 : 8);
  // Small nodes are squares. Labelled ones mostly have four rows, so that they line up. Rows are full if they can be.
  const ideal = labelled ? Math.max(most < 8 ? 1 : 4, Math.sqrt(most / 2)) : Math.sqrt(most * across);
  const even = [0, -1, 1, -2, 2]
    .map((step) => Math.round(ideal) + step)
    .find((rows) => rows > 0 && most % rows === 0);
  const rows = Math.min(most, even ?? Math.ceil(ideal));
  const columns = Math.ceil(most / rows);
  const gap = cell < 6 ? 0 : cell < 11 ? 1 : cell < 24 ? 2 : 3;
  const between = labelled ? Math.round(cell / 2.5) : 1;
  const [socketWidth, socketHeight] = [columns * cell + between, rows * cell + between];
  const cores = sockets.flatMap((members, socket) =>
    members.map((cpus, core) => ({
      x: margin + (socket % across) * socketWidth + (core % columns) * cell,
      y: top + Math.floor(socket / across) * socketHeight + Math.floor(core / columns) * cell,
      socket,
      core,
      cpus,
    })),
  );
  const width = across * socketWidth - between - gap + 2 * margin;
  const height = Math.ceil(sockets.length / across) * socketHeight - between - gap + top + bottom;
  const least = labelled ? 104 : 6;
  return { cores, cell, side: cell - gap, width: Math.max(width, least), height: Math.max(height, 6) };
}

/** Nodes flow like words in a paragraph. */
export function arrange(nodes, shapes, cell, width) {
  const plans = new Map();
  const gap = cell >= LABELLED ? 10 : cell >= 6 ? 6 : cell >= 3 ? 4 : 2;
  let [x, y, line] = [0, 0, 0];
  const tiles = nodes.map((node) => {
    if (!plans.has(node.shape)) plans.set(node.shape, plan(shapes[node.shape] ?? WITHOUT_CPUS, cell));
    const tile = { node, ...plans.get(node.shape) };
    if (x && x + tile.width > width) [x, y, line] = [0, y + line + gap, 0];
    Object.assign(tile, { x, y });
    [x, line] = [x + tile.width + gap, Math.max(line, tile.height)];
    return tile;
  });
  return {
    tiles,
    cell,
    height: y + line,
    width: tiles.reduce((most, tile) => Math.max(most, tile.width), 0),
  };
}

/** The largest cells with which everything shows at once, or else the smallest. */
export function fit(nodes, shapes, width, height, largest) {
  let layout;
  for (const cell of CELLS.filter((cell) => cell <= largest).reverse()) {
    layout = arrange(nodes, shapes, cell, width);
    if (layout.height <= height && layout.width <= width) break;
  }
  return layout;
}

/** Calls `visit(core, thread, job, thousandths)` for each CPU of a tile. */
export function eachCpu(tile, visit) {
  const runs = tile.node.runs;
  let [at, left] = [-3, 0];
  for (const core of tile.cores) {
    for (let thread = 0; thread < core.cpus.length; thread++, left--) {
      if (!left) left = runs[(at += 3) + 2];
      visit(core, thread, runs[at], runs[at + 1]);
    }
  }
}

export const holds = (node, job) => node.runs?.some((value, at) => at % 3 === 0 && value === job);

/** What lies at a point: a tile, and perhaps one of its CPUs. */
export function locate(layout, x, y) {
  const within = (box, x, y, width, height) =>
    x >= box.x && x < box.x + width && y >= box.y && y < box.y + height;
  const tile = layout.tiles.find((tile) => within(tile, x, y, tile.width, tile.height));
  if (!tile) return null;
  const found = { tile };
  eachCpu(tile, (core, thread, job, share) => {
    const inside = within(core, x - tile.x, y - tile.y, tile.cell, tile.cell);
    if (inside && x - tile.x - core.x >= (thread * tile.side) / core.cpus.length) {
      Object.assign(found, { core, cpu: core.cpus[thread], job, share });
    }
  });
  return found;
}
