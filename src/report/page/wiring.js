// The scenario's graph, with what each node used.

const NODE = { width: 176, line: 15, padding: 8 };

/** What each node used over the run, in its steps or in its evaluations. */
function usage(run, prefix) {
  // A learner only stages its work, which is done when the step commits.
  const updates = run.totals.get("step_seconds") - run.totals.get("rollout_seconds");
  return [...run.nodes].map(([name, node]) => {
    const update = !prefix && run.points(`${name}/grad_norm`).length ? updates : 0;
    const [seconds, queue, prompt, output, cost] = [
      "seconds",
      "queue_seconds",
      "prompt_tokens",
      "output_tokens",
      "cost",
    ].map((key) => run.totals.get(`${prefix}${name}/${key}`));
    const resource = node.model ?? node.store;
    const role = typeof resource === "string" ? `${node.type} · ${resource}` : String(node.type);
    return { name, role, seconds, update, queue, prompt, output, cost };
  });
}

function wiring(run) {
  const phases = [
    ["", "Training steps"],
    ["eval/", "Evaluations"],
  ].filter(([prefix]) => run.totals.get(`${prefix}episodes`) > 0);
  const shades = [
    [["seconds", "update"], "Time"],
    [["prompt", "output"], "Tokens"],
    [["cost"], "Cost"],
  ];
  const view = { prefix: phases[0]?.[0] ?? "", shade: shades[0][0] };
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

function captionOf({ role, seconds, update, queue, prompt, output, cost }) {
  return [
    role,
    seconds > 0 && duration(seconds) + (queue >= seconds / 200 ? `, ${percent(queue / seconds)} queued` : ""),
    update > 0 && `updates ${duration(update)}`,
    (prompt > 0 || output > 0) && `tokens ${compact(prompt ?? 0)} in, ${compact(output ?? 0)} out`,
    cost > 0 && `cost ${number(cost)}`,
  ].filter(Boolean);
}

function graph(run, nodes, shade) {
  const layout = new dagre.graphlib.Graph().setGraph({
    rankdir: "TB",
    nodesep: 14,
    edgesep: 8,
    ranksep: 26,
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
  const amount = (node) => sum(shade.map((figure) => node[figure] ?? 0));
  const most = Math.max(...nodes.map(amount)) || 1;
  const anyFired = nodes.some((node) => node.seconds != null);
  const box = (id) => {
    const { x, y, width, height, node } = layout.node(id);
    const line = (text, n) =>
      svg(n ? "text" : "text.name", { x: 10, y: NODE.padding + 11 + n * NODE.line }, clipped(text, n ? 28 : 21));
    const inputs = [...inputsOf(run, node.name)].map(([port, source]) => `${port} ← ${source}`);
    return svg(
      anyFired && node.seconds == null ? "g.node.idle" : "g.node",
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
  // The library's own width leaves out the edges.
  const xs = layout.edges().flatMap((ends) => layout.edge(ends).points.map(({ x }) => x));
  const left = Math.min(4, ...xs) - 4;
  const [width, height] = [Math.max(layout.graph().width, Math.max(...xs) + 4) - left, layout.graph().height];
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
    { viewBox: `${left} 0 ${width} ${height}`, style: { "max-width": `${width}px`, "min-width": `${0.7 * width}px` } },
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
