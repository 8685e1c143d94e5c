// Learning curves. Each chart shows any metric, with every group of runs overlaid.

const CHARTS = 6;
const AXES = [
  ["", "Steps"],
  ["tokens", "Tokens"],
  ["seconds", "Seconds"],
];
const SEEDS = [
  ["", "Mean and range"],
  ["each", "A line each"],
];
const MOST_SMOOTHING = 0.95;

const curveSettings = () => ({
  axis: chosen("axis", AXES)[0] || "step",
  smoothing: Math.min(MOST_SMOOTHING, Math.max(0, +asked("smoothing") || 0)),
  eachSeed: asked("seeds") === "each",
});

/** The address has a line for each group that is hidden. */
const isShown = (group) => !asked("hide").split("\n").includes(group.name);

function groupToggle(group) {
  function onchange({ target }) {
    const hidden = groups.filter((other) => (other === group ? !target.checked : !isShown(other)));
    go({ hide: hidden.map(({ name }) => name).join("\n") }, target);
  }
  const box = follow(h("input", { type: "checkbox", onchange }), ["hide"], (box) => (box.checked = isShown(group)));
  return h("label", box, swatch(group.colour), group.name);
}

function curves() {
  if (!metricKeys.length) return h("p.empty", "No step has finished yet.");
  if (page.runs.every((run) => run.reached("step") === 0)) return lastValues(true);

  const charts = firstMetrics().map((key, n) => chart(key, n + 1));
  const unzoomed = Object.fromEntries(charts.map((_, n) => [`zoom${n + 1}`, ""]));
  const hasSeeds = groups.some((group) => group.runs.length > 1);
  const every = Math.max(...page.runs.flatMap((run) => run.curves.tables.map((table) => table.every)));
  return [
    h(
      "div.controls",
      h("label", "Against", picker("Horizontal axis", "axis", AXES, { also: unzoomed })),
      hasSeeds && h("label", "Seeds", picker("Seeds", "seeds", SEEDS)),
      h("label", "Smoothing", field("smoothing", { type: "range", min: 0, max: MOST_SMOOTHING, step: 0.05, value: 0 })),
      h("span.hint", "Drag to zoom, and double-click to go back."),
    ),
    groups.length > 1 && h("div.controls.legend", groups.map(groupToggle)),
    every > 1 && h("p.sample", `A sample: the longest curves show one step in ${every}, and the last.`),
    h("div.charts", charts),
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
function linesOf(group, key, settings) {
  const seeds = group.runs.map((run) => ({ run, points: smoothed(run.points(key), settings.smoothing) }));
  const bundles = settings.eachSeed ? seeds.map((seed) => [seed]) : [seeds];
  return bundles.flatMap((bundle) => {
    const steps = [
      ...groupBy(
        bundle.flatMap(({ points }) => points),
        (point) => point.step,
      ).values(),
    ];
    const x = (points) => mean(points.map((point) => point[settings.axis]));
    steps.sort((a, b) => x(a) - x(b));
    const ys = steps.map((points) => points.map(({ value }) => value));
    const range = bundle.length > 1 ? [ys.map((y) => Math.min(...y)), ys.map((y) => Math.max(...y))] : [];
    const label = settings.eachSeed ? bundle[0].run.name : group.name;
    const raw = steps.map((points) => mean(points.map((point) => point.raw)));
    const line = { group, label, raw, seeds: ys.map((y) => y.length), allSeeds: bundle.length };
    return steps.length ? [{ ...line, columns: [steps.map(x), ys.map(mean), ...range] }] : [];
  });
}

function chart(firstKey, n) {
  const [metric, zoom] = [`chart${n}`, `zoom${n}`];
  const choices = distinct([firstKey, ...metricKeys.toSorted()]).map((key) => [key, key]);
  const [canvas, tip] = [h("div.plot"), h("div.tip", { hidden: true })];
  let plot, settings;
  const size = () => ({ width: canvas.clientWidth, height: 200 });

  function draw() {
    plot?.destroy();
    settings = curveSettings();
    const lines = groups.filter(isShown).flatMap((group) => linesOf(group, chosen(metric, choices)[0], settings));
    const [min, max] = asked(zoom).split("_").map(Number);
    const [series, bands] = [[{}], []];
    for (const { group, columns } of lines) {
      const points = { show: columns[0].length <= 24, size: 5, fill: group.colour };
      series.push({
        stroke: group.colour,
        dash: group.dash,
        width: settings.eachSeed ? 1 : 1.75,
        spanGaps: true,
        points,
      });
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
      settings.axis === "seconds"
        ? {}
        : { incrs: [...Array(15).keys()].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) };
    const values = (_, ticks) => ticks.map(number);
    const options = {
      ...size(),
      series,
      bands,
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false } },
      scales: { x: { time: false, ...(min < max && max - min < 1e18 && { range: [min, max], min, max }) } },
      axes: [
        { ...axis, ...wholes, values, size: 24 },
        { ...axis, values, size: 50 },
      ],
      hooks: { setCursor: [(plot) => showTip(plot, lines)], setSelect: [zoomIn] },
    };
    plot = new uPlot(options, lines.length ? uPlot.join(lines.map(({ columns }) => columns)) : [[]], canvas);
  }

  function zoomIn({ select: { left, width } }) {
    const ends = [left, left + width].map((position) => +plot.posToVal(position, "x").toPrecision(6));
    // The plot is replaced, which must wait until it has handled the mouse.
    if (width > 0) setTimeout(() => go({ [zoom]: ends.join("_") }, canvas));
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
        settings.smoothing > 0 && h("span.hint", ` (unsmoothed ${number(raw)})`),
        ` ${clipped(label, 44)}`,
        seeds < allSeeds && h("span.hint", ` (${seeds} of ${allSeeds} seeds)`),
      );
    put(tip, h("div.hint", `${settings.axis} ${number(at)}`), found.slice(0, 12).map(row));
    tip.classList.toggle("left", plot.cursor.left > plot.over.clientWidth / 2);
  }

  new ResizeObserver(() => (plot ? plot.setSize(size()) : draw())).observe(canvas);
  follow(canvas, [metric, zoom, "axis", "smoothing", "seeds", "hide"], () => plot && draw());
  canvas.addEventListener("dblclick", () => go({ [zoom]: "" }, canvas));
  return h("figure.card.chart", picker("Metric", metric, choices), canvas, tip);
}
