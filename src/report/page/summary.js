// What the runs came to: a line for each group, a sweep's tables, and every metric's last value.

/** What each run said of its own health. */
function warnings() {
  const line = (run, warning) => h("p.warning.health", warning, page.runs.length > 1 && ` (${run.name})`);
  const lines = page.runs.flatMap((run) => run.warnings.map((warning) => line(run, warning)));
  const more = lines.splice(8);
  return [lines, more.length > 0 && h("details", h("summary", plural(more.length, "more warning")), more)];
}

/** The least and the most steps that these runs took, or the one number that they all did. */
function lengthsOf(runs) {
  const steps = runs.map((run) => run.reached("step"));
  return distinct([Math.min(...steps), Math.max(...steps)]).map(count);
}

function unequalNotice({ name, runs }) {
  const [least, most] = lengthsOf(runs);
  const rest = "Its totals and last values are means over unequal runs, and its curves end as means of fewer seeds.";
  return most && h("p.warning.unequal", `The seeds of ${name} took from ${least} to ${most} steps. ${rest}`);
}

function summary() {
  const hasCost = page.runs.some((run) => run.totals.has("cost") || run.totals.has("eval/cost"));
  const row = ({ name, colour, runs }) => {
    const average = (of) => mean(runs.map(of));
    const both = (key) => average((run) => (run.totals.get(key) ?? 0) + (run.totals.get(`eval/${key}`) ?? 0));
    const scores = runs.map((run) => run.points("eval/score")).filter((points) => points.length);
    const ends = scores.some((points) => points.length > 1) ? [0, -1] : [0];
    const cells = [
      runs.length,
      lengthsOf(runs).join(" to "),
      ...["episodes", "eval/episodes"].map((key) => count(Math.round(average((run) => run.totals.get(key) ?? 0)))),
      count(Math.round(both("dropped"))),
      compact(average((run) => run.reached("tokens"))),
      duration(average((run) => run.reached("seconds"))),
      ...(hasCost ? [number(both("cost"))] : []),
      ends.map((end) => number(mean(scores.map((points) => points.at(end).value)))).join(" → "),
    ];
    return h(
      "tr",
      h("th.name", swatch(colour), name),
      cells.map((cell) => h("td.number", cell)),
    );
  };
  const headings = [
    "Run",
    "#Seeds",
    "#Steps",
    "#Episodes",
    "#Held out",
    "#Dropped",
    "#Training tokens",
    "#Training time",
  ];
  return [
    h(
      "div.card",
      table([...headings, ...(hasCost ? ["#Cost"] : []), "#Held-out score"], groups.map(row)),
      glossary("held out", "dropped", "training tokens", "held-out score"),
    ),
    groups.map(unequalNotice),
    comparisons(),
  ];
}

function lastValues(open) {
  const last = (runs, key) => mean(runs.flatMap((run) => run.points(key).slice(-1)).map(({ value }) => value));
  const row = (key) =>
    h(
      "tr",
      h("th.name", key),
      groups.map(({ runs }) => h("td.number", number(last(runs, key)))),
    );
  const body = h("div");
  const draw = () =>
    body.firstChild ?? put(body, table(["Metric", ...groups.map(({ name }) => `#${name}`)], metricKeys.map(row)));
  // At once if it was open before a reload, or what is below it would move.
  if (open || history.state) draw();
  return h("details.card", { open, ontoggle: draw }, h("summary", "Every metric's last value"), body);
}
