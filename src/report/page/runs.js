// The page's data: runs, and groups of runs that differ only in their seeds.

const PALETTE = [
  "#2563c9",
  "#e0701a",
  "#1a9367",
  "#c5344a",
  "#8250c4",
  "#0e9bb5",
  "#a8860b",
  "#d457a8",
  "#5d6b7c",
  "#6f9a1d",
];

const page = JSON.parse(document.getElementById("data").textContent);

for (const run of page.runs) {
  run.totals = mapOf(run.curves.totals);
  /** Each metric's points, oldest first. */
  run.points = (key) => {
    const table = run.curves.tables.find((table) => Object.hasOwn(table.columns, key));
    const point = (value, n) => ({ value, step: table.step[n], tokens: table.tokens[n], seconds: table.seconds[n] });
    return (table?.columns[key] ?? []).map(point).filter(({ value }) => value != null);
  };
  run.reached = (axis) => Math.max(0, ...run.curves.tables.map((table) => table[axis].at(-1) ?? 0));
  if (run.detail) run.nodes = mapOf(run.detail.scenario.nodes);
}

const groups = [...groupBy(page.runs, (run) => run.group)].map(([name, runs], n) => ({
  name: page.comparisons.length || runs.length === 1 || name !== runs[0].name ? name : `${name} and other seeds`,
  runs,
  colour: PALETTE[n % PALETTE.length],
  dash: n >= PALETTE.length ? [8, 4] : undefined,
  shown: true,
}));

const metricKeys = distinct(
  page.runs.flatMap((run) => run.curves.tables.flatMap(({ columns }) => Object.keys(columns))),
);

const swatch = (colour) => h("span.swatch", { style: { background: colour } });

/** The node in a source such as "peers.best". */
const nodeOf = (source) => String(source).split(".")[0];
const inputsOf = (run, node) => mapOf(run.nodes.get(node)?.inputs);
