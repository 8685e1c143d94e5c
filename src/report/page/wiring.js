// The scenario's graph, with what each node used.

const NODE = { width: 164, line: 15, padding: 8 };

/** What each node used over the run, in its steps or in its evaluations. */
function usage(run, prefix) {
  return [...run.nodes].map(([name, node]) => {
    const [seconds, queue, prompt, output, cost] = [
      "seconds",
      "queue_seconds",
      "prompt_tokens",
      "output_tokens",
      "cost",
    ].map((key) => run.totals.get(`${prefix}${name}/${key}`));
    const resource = node.model ?? node.store;
    const role = typeof resource === "string" ? `${node.type} · ${resource}` : String(node.type);
    return { name, role, seconds, queue, prompt, output, cost, fired: seconds != null || prompt != null };
  });
}

function wiring(run) {
  const phases = [
    ["", "Training steps"],
    ["eval/", "Evaluations"],
  ].filter(([prefix]) => run.totals.get(`${prefix}episodes`) > 0);
  const shades = [
    ["seconds", "Time"],
    ["tokens", "Tokens"],
    ["cost", "Cost"],
  ];
  const view = { prefix: phases[0]?.[0] ?? "", shade: "seconds" };
  const drawing = h("div.card.scroll.graph");
  const change = (changes) => put(drawing, graph(run, usage(run, Object.assign(view, changes).prefix), view.shade));
  change({});
  return [
    h(
      "div.controls",
      phases.length > 1 &&
        h(
          "label",
          "Totals of",
          picker("Totals of", phases, view.prefix, (prefix) => change({ prefix })),
        ),
      h(
        "label",
        "Shade by",
        picker("Shade by", shades, view.shade, (shade) => change({ shade })),
      ),
      h("span.hint", "A node's time is summed over episodes, which overlap. A dashed node did not fire."),
    ),
    drawing,
  ];
}

function captionOf({ role, seconds, queue, prompt, output, cost }) {
  return [
    role,
    seconds != null && duration(seconds) + (queue > 0 && seconds > 0 ? `, ${percent(queue / seconds)} queued` : ""),
    (prompt > 0 || output > 0) && `tokens ${compact(prompt ?? 0)} in, ${compact(output ?? 0)} out`,
    cost > 0 && `cost ${number(cost)}`,
  ].filter(Boolean);
}

function graph(run, nodes, shade) {
  const layout = new dagre.graphlib.Graph().setGraph({
    rankdir: "TB",
    nodesep: 22,
    edgesep: 14,
    ranksep: 22,
    marginx: 4,
    marginy: 4,
  });
  // By number, since the library keeps its nodes in a plain object.
  const ids = new Map(nodes.map(({ name }, n) => [name, `n${n}`]));
  for (const node of nodes) {
    const height = 2 * NODE.padding + NODE.line * (1 + captionOf(node).length);
    layout.setNode(ids.get(node.name), { width: NODE.width, height, node });
    for (const [from, wires] of groupBy(inputsOf(run, node.name), ([, source]) => nodeOf(source))) {
      const title = wires.map(([port, source]) => `${source} → ${node.name}.${port}`).join("\n");
      if (ids.has(from)) layout.setEdge(ids.get(from), ids.get(node.name), { title });
    }
  }
  if (!nodes.length) return h("p.empty", "The scenario has no nodes.");
  dagre.layout(layout);

  const edges = layout.edges().map((ends) => {
    const { points, title } = layout.edge(ends);
    return { ends, path: svg("path.edge", { d: curve(points), "marker-end": "url(#arrow)" }, svg("title", title)) };
  });
  const light = (id) => edges.forEach(({ ends, path }) => path.classList.toggle("lit", ends.v === id || ends.w === id));
  const amount = (node) => (shade === "tokens" ? (node.prompt ?? 0) + (node.output ?? 0) : (node[shade] ?? 0));
  const most = Math.max(...nodes.map(amount)) || 1;
  const anyFired = nodes.some((node) => node.fired);
  const box = (id) => {
    const { x, y, width, height, node } = layout.node(id);
    const line = (text, n) =>
      svg(n ? "text" : "text.name", { x: 10, y: NODE.padding + 11 + n * NODE.line }, clipped(text, n ? 28 : 21));
    const inputs = [...inputsOf(run, node.name)].map(([port, source]) => `${port} ← ${source}`);
    return svg(
      anyFired && !node.fired ? "g.node.idle" : "g.node",
      {
        transform: `translate(${x - width / 2} ${y - height / 2})`,
        onmouseenter: () => light(id),
        onmouseleave: () => light(),
      },
      svg("title", [node.name, ...captionOf(node), ...inputs].join("\n")),
      svg("rect", { width, height, rx: 7, fill: `hsl(28 95% ${100 - (24 * amount(node)) / most}%)` }),
      [node.name, ...captionOf(node)].map(line),
    );
  };
  const { width, height } = layout.graph();
  const arrow = {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 7,
    refY: 4,
    markerWidth: 7,
    markerHeight: 7,
    markerUnits: "userSpaceOnUse",
    orient: "auto",
  };
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, style: { "max-width": `${width}px`, "min-width": `${0.7 * width}px` } },
    svg("marker", arrow, svg("path", { d: "M0 0L8 4L0 8z" })),
    edges.map(({ path }) => path),
    layout.nodes().map(box),
  );
}

/** A smooth path from the first point to the last, drawn towards those between. */
function curve(points) {
  const bends = points.slice(1, -1).map((point, n) => {
    const next = points[n + 2];
    return `Q${point.x} ${point.y} ${(point.x + next.x) / 2} ${(point.y + next.y) / 2}`;
  });
  return `M${points[0].x} ${points[0].y}${bends.join("")}L${points.at(-1).x} ${points.at(-1).y}`;
}
