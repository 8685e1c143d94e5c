// Routes the wiring's edges. They cross a row of nodes straight, and bend only between rows, so none runs behind a node.

/** Gives each edge of a laid-out graph its `stops`: an x, with the top and the bottom of a straight piece there. */
function route(layout) {
  const rows = groupBy(
    layout.nodes().map((id) => layout.node(id)),
    ({ y }) => y,
  );
  const half = (y) => Math.max(...rows.get(y).map(({ height }) => height)) / 2;
  const edges = layout.edges().map((ends) => {
    const [from, to] = [layout.node(ends.v), layout.node(ends.w)];
    const crossings = layout.edge(ends).points.filter(({ y }) => rows.has(y) && from.y < y && y < to.y);
    const stops = [
      { x: from.x, top: from.y + from.height / 2, bottom: from.y + half(from.y) },
      ...crossings.map(({ x, y }) => ({ x, top: y - half(y), bottom: y + half(y) })),
      { x: to.x, top: to.y - half(to.y) - 6, bottom: to.y - to.height / 2 },
    ];
    return { ...layout.edge(ends), ends, from, to, stops };
  });
  // Spread along a node's side, in the order of where they lead.
  for (const [side, own, next] of [
    ["from", 0, 1],
    ["to", -1, -2],
  ])
    for (const [{ x, width }, all] of groupBy(edges, (edge) => edge[side]))
      all
        .toSorted((a, b) => a.stops.at(next).x - b.stops.at(next).x)
        .forEach(({ stops }, n) => (stops.at(own).x = x + width * ((n + 1) / (all.length + 1) - 0.5)));
  return edges;
}

function pathThrough(stops) {
  const piece = ({ x, top, bottom }, n) => {
    if (!n) return `M${x} ${top}V${bottom}`;
    const middle = (stops[n - 1].bottom + top) / 2;
    return `C${stops[n - 1].x} ${middle} ${x} ${middle} ${x} ${top}V${bottom}`;
  };
  return stops.map(piece).join("");
}
