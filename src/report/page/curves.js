// Learning curves. Each chart shows any metric, with every group of runs overlaid.

const CHARTS = 6;
const AXES = [
  ["step", "Steps"],
  ["tokens", "Tokens"],
  ["seconds", "Seconds"],
];

function curves() {
  if (!metricKeys.length) return h("p.empty", "No step has finished yet.");
  if (page.runs.every((run) => run.reached("step") === 0)) return lastValues(true);

  const view = { axis: "step", smoothing: 0, eachSeed: false };
  const charts = firstMetrics().map((key) => chart(key, view));
  const change = (changes) => {
    Object.assign(view, changes);
    charts.forEach((chart) => chart.draw());
  };
  const toggle = (group) => {
    const onchange = (event) => {
      group.shown = event.target.checked;
      change({});
    };
    return h("label", h("input", { type: "checkbox", checked: true, onchange }), swatch(group.colour), group.name);
  };
  const hasSeeds = groups.some((group) => group.runs.length > 1);
  const every = Math.max(...page.runs.flatMap((run) => run.curves.tables.map((table) => table.every)));
  const smooth = (event) => change({ smoothing: +event.target.value });
  const seeds = [
    [false, "Mean and range"],
    [true, "A line each"],
  ];
  return [
    h(
      "div.controls",
      h(
        "label",
        "Against",
        picker("Horizontal axis", AXES, "step", (axis) => change({ axis })),
      ),
      hasSeeds &&
        h(
          "label",
          "Seeds",
          picker("Seeds", seeds, false, (eachSeed) => change({ eachSeed })),
        ),
      h("label", "Smoothing", h("input", { type: "range", min: 0, max: 0.95, step: 0.05, value: 0, oninput: smooth })),
      h("span.hint", "Drag to zoom, and double-click to go back."),
    ),
    groups.length > 1 && h("div.controls.legend", groups.map(toggle)),
    every > 1 && h("p.sample", `A sample: the longest curves show one step in ${every}, and the last.`),
    h(
      "div.charts",
      charts.map((chart) => chart.element),
    ),
    lastValues(false),
  ];
}

/** Held-out results first, then the rewards, then whatever else moves. */
function firstMetrics() {
  const nodes = page.runs.flatMap((run) => [...(run.nodes ?? [])]);
  const rewards = nodes.filter(([, node]) => node.type === "reward").map(([name]) => `${name}/mean`);
  const matching = (pattern) => metricKeys.filter((key) => pattern.test(key));
  const moves = (key) => page.runs.some((run) => distinct(run.points(key).map(({ value }) => value)).length > 1);
  const wanted = [
    ...matching(/^eval\/score$/),
    ...matching(/^eval\/.*true_quality$/),
    ...nodes.map(([name]) => `eval/${name}`).filter((key) => metricKeys.includes(key)),
    ...rewards.filter((key) => metricKeys.includes(key)),
    ...[/^[^/]+\/valid_share$/, /^[^/]+\/criteria$/, /\/(loss|entropy)$/, /^step_seconds$/]
      .flatMap(matching)
      .filter(moves),
  ];
  return distinct([...wanted, ...metricKeys]).slice(0, CHARTS);
}

/** An exponential moving average, with its early bias taken out. */
function smoothed(points, weight) {
  let [total, mass] = [0, 0];
  return points.map((point) => {
    [total, mass] = [total * weight + point.value, mass * weight + 1];
    return { ...point, value: total / mass, raw: point.value };
  });
}

/** What a line shows at `at`: its own point, or the straight piece between two. Past its ends it shows nothing. */
function readLine({ columns: [xs, ys], raw, seeds }, at) {
  const after = xs.findIndex((x) => x >= at);
  const isMeasured = xs[after] === at;
  if (!isMeasured && after < 1) return null;
  const before = isMeasured ? after : after - 1;
  const share = isMeasured ? 0 : (at - xs[before]) / (xs[after] - xs[before]);
  const between = (values) => values[before] + share * (values[after] - values[before]);
  return { value: between(ys), raw: between(raw), seeds: Math.min(seeds[before], seeds[after]), isMeasured };
}

/**
 * A line's columns are x and y and, if it is a mean over seeds, their least and greatest y. Beside them are each y
 * before smoothing, and how many seeds it is of.
 */
function linesOf(group, key, view) {
  const seeds = group.runs.map((run) => ({ run, points: smoothed(run.points(key), view.smoothing) }));
  const bundles = view.eachSeed ? seeds.map((seed) => [seed]) : [seeds];
  return bundles.flatMap((bundle) => {
    const steps = [
      ...groupBy(
        bundle.flatMap(({ points }) => points),
        (point) => point.step,
      ).values(),
    ];
    const x = (points) => mean(points.map((point) => point[view.axis]));
    steps.sort((a, b) => x(a) - x(b));
    const ys = steps.map((points) => points.map(({ value }) => value));
    const range = bundle.length > 1 ? [ys.map((y) => Math.min(...y)), ys.map((y) => Math.max(...y))] : [];
    const label = view.eachSeed ? bundle[0].run.name : group.name;
    const raw = steps.map((points) => mean(points.map((point) => point.raw)));
    const line = { group, label, raw, seeds: ys.map((y) => y.length), allSeeds: bundle.length };
    return steps.length ? [{ ...line, columns: [steps.map(x), ys.map(mean), ...range] }] : [];
  });
}

function chart(key, view) {
  const [canvas, tip] = [h("div.plot"), h("div.tip", { hidden: true })];
  let plot;
  const size = () => ({ width: canvas.clientWidth, height: 200 });

  function draw() {
    plot?.destroy();
    const lines = groups.filter((group) => group.shown).flatMap((group) => linesOf(group, key, view));
    const [series, bands] = [[{}], []];
    for (const { group, columns } of lines) {
      const points = { show: columns[0].length <= 24, size: 5, fill: group.colour };
      series.push({ stroke: group.colour, dash: group.dash, width: view.eachSeed ? 1 : 1.75, spanGaps: true, points });
      if (columns.length === 2) continue;
      bands.push({ series: [series.length + 1, series.length], fill: `${group.colour}22` });
      series.push(...[0, 1].map(() => ({ stroke: "transparent", spanGaps: true, points: { show: false } })));
    }
    const axis = {
      stroke: "#667085",
      font: "11px system-ui",
      ticks: { show: false },
      grid: { stroke: "#edf0f4", width: 1 },
    };
    const wholes =
      view.axis === "seconds" ? {} : { incrs: [...Array(15).keys()].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) };
    const values = (_, ticks) => ticks.map(number);
    const options = {
      ...size(),
      series,
      bands,
      legend: { show: false },
      cursor: { y: false, points: { show: false } },
      scales: { x: { time: false } },
      axes: [
        { ...axis, ...wholes, values, size: 24 },
        { ...axis, values, size: 50 },
      ],
      hooks: { setCursor: [(plot) => showTip(plot, lines)] },
    };
    plot = new uPlot(options, lines.length ? uPlot.join(lines.map(({ columns }) => columns)) : [[]], canvas);
  }

  function showTip(plot, lines) {
    tip.hidden = plot.cursor.idx == null;
    if (tip.hidden) return;
    const at = plot.data[0][plot.cursor.idx];
    const found = lines.flatMap((line) => [readLine(line, at)].filter(Boolean).map((read) => ({ ...line, ...read })));
    found.sort((a, b) => b.value - a.value);
    const row = ({ group, label, value, raw, seeds, allSeeds, isMeasured }) =>
      h(
        "div",
        swatch(group.colour),
        h("b", isMeasured ? "" : "≈", number(value)),
        view.smoothing > 0 && h("span.hint", ` (unsmoothed ${number(raw)})`),
        ` ${clipped(label, 44)}`,
        seeds < allSeeds && h("span.hint", ` (${seeds} of ${allSeeds} seeds)`),
      );
    put(tip, h("div.hint", `${view.axis} ${number(at)}`), found.slice(0, 12).map(row));
    tip.classList.toggle("left", plot.cursor.left > plot.over.clientWidth / 2);
  }

  new ResizeObserver(() => (plot ? plot.setSize(size()) : draw())).observe(canvas);
  const choose = picker(
    "Metric",
    metricKeys.toSorted().map((key) => [key, key]),
    key,
    (chosen) => {
      key = chosen;
      draw();
    },
  );
  return { draw, element: h("figure.card.chart", choose, canvas, tip) };
}
