// A sweep's tables: for each metric, its variants at equal steps beside the same at equal tokens.

function comparisons() {
  const metrics = groupBy(page.comparisons, ({ sweep, metric }) => JSON.stringify([sweep, metric]));
  return [...metrics.values()].map(comparison);
}

function comparison(tables, n) {
  const [{ sweep, metric, unfinished }] = tables;
  const values = tables.flatMap(({ rows }) => rows.map(({ value }) => value).filter(Boolean));
  // One scale for all the tables, so that their whiskers can be compared.
  const ends = values.flatMap(({ mean, margin }) => [mean - margin, mean + margin]);
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const x = (value) => 6 + (108 * (value - low)) / (high - low || 1);
  // Four figures in the largest mean, as on the terminal.
  const largest = Math.max(0, ...values.map(({ mean }) => Math.abs(mean))) || 1;
  const fixed = (value) =>
    value.toFixed(Math.min(12, Math.max(0, 3 - Math.floor(Math.log10(largest))))).replace("-", "−");
  const estimate = (found, plus) =>
    found
      ? (found.mean >= 0 ? plus : "") + [found.mean, found.margin].filter(Number.isFinite).map(fixed).join(" ± ")
      : "–";
  const whisker = ({ mean, margin }) =>
    svg(
      "svg.whisker",
      { width: 120, height: 14 },
      svg("line", { x1: x(mean - margin), x2: x(mean + margin), y1: 7, y2: 7 }),
      svg("circle", { cx: x(mean), cy: 7, r: 3.5 }),
    );
  function cells({ equal, rows }, row) {
    const { value, difference, step, tokens } = rows[row];
    const isClear = difference?.margin != null && Math.abs(difference.mean) > difference.margin;
    const spent = value && (equal === "tokens" ? `at step ${+step.toFixed(1)}` : `${compact(tokens)} tokens`);
    return [
      h("td.number.first", estimate(value, "")),
      h(isClear ? "td.number.clear" : "td.number", estimate(difference, "+")),
      h("td.spent", value && whisker(value), h("span.hint", spent)),
    ];
  }
  function row({ label }, row) {
    const seeds = distinct(tables.map(({ rows }) => rows[row].seeds)).join(" / ");
    return h(
      "tr",
      h("th.name", label),
      h("td.number", seeds),
      tables.map((table) => cells(table, row)),
    );
  }
  const title = ({ equal, at }) => (equal ? `Equal ${equal}: ` : "At ") + at.replace(/\d{5,}/, (long) => count(+long));
  const head = h(
    "thead",
    h(
      "tr",
      h("td", { colspan: 2 }),
      tables.map((table) => h("th.first.basis", { colspan: 3 }, title(table))),
    ),
    h(
      "tr",
      h("td"),
      h("th.number", "Seeds"),
      tables.map(() => [h("th.number.first", "Mean ± 95%"), h("th.number", "Against the first"), h("td")]),
    ),
  );
  return h(
    "div.card.comparison",
    h("h3", metric, sweep && h("span.hint", ` in ${sweep}`)),
    h("div.scroll", h("table", head, h("tbody", tables[0].rows.map(row)))),
    unfinished > 0 && h("p.hint.unfinished", `It leaves out ${plural(unfinished, "unfinished run")}.`),
    tables.map((table) => table.note && h("p.hint", `${title(table)}. ${table.note}`)),
    n === 0 && glossary("± 95%", "against the first"),
  );
}
