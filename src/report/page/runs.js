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
}

const detailed = page.runs.filter((run) => run.detail);
for (const run of detailed) {
  const { scenario, training, held_out: heldOut } = run.detail;
  run.nodes = mapOf(scenario.nodes);
  run.episodes = [...training.shown, ...heldOut.shown.map((episode) => ({ ...episode, isHeldOut: true }))];
  run.episodes.sort((a, b) => !!a.isHeldOut - !!b.isHeldOut || a.step - b.step || a.slot - b.slot);
}

/** Their names in an address. A held-out task may have the id of a trained one. */
const taskOf = ({ task, isHeldOut }) => `${isHeldOut ? "eval" : "train"}.${task}`;
const idOf = (episode) => `${episode.step}.${episode.slot}.${taskOf(episode)}`;

/** The answers' held-out scores, or else the first rewards. */
const marksOf = (episode) => episode.score ?? Object.values(episode.rewards ?? {})[0]?.rewards;

const groups = [...groupBy(page.runs, (run) => run.group)].map(([name, runs], n) => ({
  name: page.comparisons.length || runs.length === 1 || name !== runs[0].name ? name : `${name} and other seeds`,
  runs,
  colour: PALETTE[n % PALETTE.length],
  dash: n >= PALETTE.length ? [8, 4] : undefined,
}));

const metricKeys = distinct(
  page.runs.flatMap((run) => run.curves.tables.flatMap(({ columns }) => Object.keys(columns))),
);

const swatch = (colour) => h("span.swatch", { style: { background: colour } });

/** The node in a source such as "peers.best". */
const nodeOf = (source) => String(source).split(".")[0];
const inputsOf = (run, node) => mapOf(run.nodes.get(node)?.inputs);
