// The scenario's graph, with what each node used.

const NODE = { line: 16, padding: 8, margin: 10, mostCharacters: 40 };
const SHADES = [
  ["", "Time", ["seconds", "update"]],
  ["tokens", "Tokens", ["prompt", "output"]],
  ["cost", "Cost", ["cost"]],
];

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
    ["", "Training steps", ""],
    ["eval", "Evaluations", "eval/"],
  ].filter(([, , prefix]) => run.totals.get(`${prefix}episodes`) > 0);
  const draw = () => graph(run, usage(run, chosen("totals", phases)?.[2] ?? ""), chosen("shade", SHADES)[2]);
  return [
    h(
      "div.controls",
      phases.length > 1 && h("label", "Totals of", picker("Totals of", "totals", phases)),
      h("label", "Shade by", picker("Shade by", "shade", SHADES)),
      h("span.hint", "Point at a node to see its wires and their ports. A dashed node did not fire."),
    ),
    h(
      "div.card",
      view("div.scroll.graph", ["totals", "shade"], draw),
      glossary(
        ["role · model", "the second line of a node"],
        ["time", "summed over episodes, which overlap"],
        "queued",
      ),
    ),
  ];
}

const ruler = document.createElement("canvas").getContext("2d");

/** In the fonts that the style sheet gives a node's name and its other lines. */
function widthOf(text, line) {
  ruler.font = `${line ? "12px" : "600 14px"} system-ui, sans-serif`;
  return ruler.measureText(text).width;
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
    nodesep: 30,
    edgesep: 16,
    ranksep: 48,
    marginx: 4,
    marginy: 4,
  });
  // By number, since the library keeps its nodes in a plain object.
  const ids = new Map(nodes.map(({ name }, n) => [name, `n${n}`]));
  for (const node of nodes) {
    const lines = [node.name, ...captionOf(node)].map((text) => clipped(text, NODE.mostCharacters));
    const width = 2 * NODE.margin + Math.ceil(Math.max(...lines.map(widthOf)));
    layout.setNode(ids.get(node.name), { width, height: 2 * NODE.padding + NODE.line * lines.length, node, lines });
    for (const [from, wires] of groupBy(inputsOf(run, node.name), ([, source]) => nodeOf(source))) {
      const title = wires.map(([port, source]) => `${source} → ${node.name}.${port}`).join("\n");
      const ports = wires.map(([port]) => port).join(", ");
      if (ids.has(from)) layout.setEdge(ids.get(from), ids.get(node.name), { title, ports });
    }
  }
  if (!nodes.length) return h("p.empty", "The scenario has no nodes.");
  dagre.layout(layout);

  const edges = route(layout).map(({ ends, stops, title, ports }) => {
    const path = svg("path.edge", { d: pathThrough(stops), "marker-end": "url(#arrow)" }, svg("title", title));
    return { ends, path, stops, port: svg("text.port", clipped(ports, NODE.mostCharacters)) };
  });
  function light(id) {
    for (const { ends, path, stops, port } of edges) {
      const isLit = ends.v === id || ends.w === id;
      [path, port].forEach((part) => part.classList.toggle("lit", isLit));
      path.classList.toggle("dim", !!id && !isLit);
      // At the far end, since the wires crowd together at the near one.
      const [first, last] = [stops[0], stops.at(-1)];
      port.setAttribute("x", ends.v === id ? last.x : first.x);
      port.setAttribute("y", ends.v === id ? last.bottom - 10 : first.top + 15);
    }
  }
  const amount = (node) => sum(shade.map((figure) => node[figure] ?? 0));
  const most = Math.max(...nodes.map(amount)) || 1;
  const anyFired = nodes.some((node) => node.seconds != null);
  const box = (id) => {
    const { x, y, width, height, node, lines } = layout.node(id);
    const line = (text, n) =>
      svg(n ? "text" : "text.name", { x: NODE.margin, y: NODE.padding + 12 + n * NODE.line }, text);
    const inputs = [...inputsOf(run, node.name)].map(([port, source]) => `${port} ← ${source}`);
    return svg(
      anyFired && node.seconds == null ? "g.node.idle" : "g.node",
      {
        transform: `translate(${x - width / 2} ${y - height / 2})`,
        onmouseenter: () => light(id),
        onmouseleave: () => light(),
        onpointerdown: () => light(id),
      },
      svg("title", [node.name, ...captionOf(node), ...inputs].join("\n")),
      svg("rect", { width, height, rx: 7, fill: `hsl(28 95% ${100 - (24 * amount(node)) / most}%)` }),
      lines.map(line),
    );
  };
  // The library's own width leaves out the edges.
  const xs = edges.flatMap(({ stops }) => stops.map(({ x }) => x));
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
    {
      viewBox: `${left} 0 ${width} ${height}`,
      style: { "max-width": `${width}px`, overflow: "visible", "min-width": `${0.92 * width}px` },
    },
    svg("marker", arrow, svg("path", { d: "M0 0L8 4L0 8z" })),
    edges.map(({ path }) => path),
    layout.nodes().map(box),
    edges.map(({ port }) => port),
  );
}
