// An episode's criterion × answer verdicts, with the judge's reasons and the criteria that were rejected.

const weightOf = ({ weight }) => h(weight < 0 ? "span.weight.bad" : "span.weight.good", signed(weight));
const criterionText = ({ text, check }) => [text, check && check !== text && h("code", check)];

function rejectedRow(criterion, columns) {
  const reason = h("div.reason", `Rejected: ${criterion.reason}`);
  return h(
    "tr.rejected",
    h("td", weightOf(criterion)),
    h("td.criterion", { colspan: columns + 1 }, h("s", criterionText(criterion)), reason),
  );
}

/** `onPick` hears which answer a chosen verdict is about. */
function verdictTables(episode, samples, onPick) {
  const drawn = new Map();
  return [...mapOf(episode.verdicts)].map(([output, verdicts]) => {
    // An output that only picks among an earlier one's rubrics is a mark on those.
    const keys = verdicts.rubrics.map((rubric) => JSON.stringify(rubric));
    const earlier = [...samples.inputs(output)]
      .map((node) => drawn.get(node))
      .find((all) => keys.every((key) => all?.has(key)));
    if (earlier) {
      distinct(keys).forEach((key) =>
        earlier.get(key).forEach(({ caption }) => caption.append(h("span.badge.good", output))),
      );
      return null;
    }
    const answers = samples.behind(output, "answers", verdicts.answers);
    const proposals = samples.behind(output, "rubrics", verdicts.rubrics.length);
    const blocks = verdicts.rubrics.map((rubric, n) => {
      const isNamed = verdicts.rubrics.length > 1 || rubric.origin !== "given";
      const caption = h("th", { colspan: answers.length + 2 }, isNamed && `Rubric ${proposals[n].label}`);
      if (!rubric.criteria.length && !rubric.rejected)
        caption.append(h("span.badge", rubric.origin === "malformed" ? "malformed" : "no criteria"));
      const rows = rubric.criteria.map((_, row) =>
        verdictRow(rubric, row, answers, verdicts.paired ? n : null, onPick),
      );
      const rejected = (rubric.rejected ?? []).map((criterion) => rejectedRow(criterion, answers.length));
      return { key: keys[n], caption, element: h("tbody", h("tr.rubric", caption), rows, rejected) };
    });
    drawn.set(
      nodeOf(output),
      groupBy(blocks, ({ key }) => key),
    );
    const head = h(
      "thead",
      h(
        "tr",
        h("th.output", { colspan: 2 }, output),
        answers.map(({ label }) => h("th.mark", label)),
      ),
    );
    return h(
      "div.scroll",
      h(
        "table.verdicts",
        head,
        blocks.map(({ element }) => element),
      ),
    );
  });
}

/** The marks that these tables use. */
function verdictGlossary(episode, tables) {
  const rubrics = Object.values(episode.verdicts).flatMap(({ rubrics }) => rubrics);
  const has = (selector) => tables.some((table) => table?.querySelector(selector));
  const mark = (kind, text, met) => h(`span.key.${kind}`, { style: { "--met": met } }, text);
  return glossary(
    [mark("merit", "✓", 1), "met"],
    has(".fault") && [mark("fault", "✗", 1), "a fault that the answer has"],
    [mark("merit", "·", 0), "not met"],
    rubrics.some(({ met }) => met.flat().some((level) => level % 1)) && [mark("merit", ".50", 0.5), "partly met"],
    [weightOf({ weight: 2 }), "a criterion's weight, which is negative for a fault"],
    "A1, A2",
    episode.proposals?.length > 0 && "P1, P2",
    has(".badge.good") && [h("span.badge.good", "node.port"), "that output chose this rubric"],
    has(".rejected") && [h("s", "struck out"), "rejected, so it counts for nothing"],
    rubrics.some(({ p }) => p) && ["p", "the judge's probability of “met”: click a mark to see it"],
  );
}

/** `only` is the one answer that a paired rubric was judged on. */
function verdictRow(rubric, row, answers, only, onPick) {
  const criterion = rubric.criteria[row];
  const said = h("div.reason");
  const cell = (answer, column) => {
    if (only != null && column !== only) return h("td");
    const index = only == null ? column : 0;
    const [met, reason] = [rubric.met[row][index], rubric.reasons?.[row]?.[index]];
    const [p, counted] = [rubric.p?.[row]?.[index], rubric.soft?.[row]?.[index] ?? met];
    const verdict = met === 1 ? "met" : met === 0 ? "not met" : number(met);
    const figures = `${p == null ? "" : `, p = ${number(p)}`}${counted === met ? "" : `, counted as ${number(counted)}`}`;
    const words = `${answer.label}: ${verdict}${figures}${reason ? `. ${reason}` : ""}`;
    const onclick = ({ target }) => {
      put(said, (reason || figures) && said.textContent !== words && words);
      target.closest("tr").querySelector("[aria-pressed]")?.removeAttribute("aria-pressed");
      if (said.textContent) target.ariaPressed = "true";
      onPick(answer);
    };
    const isFault = criterion.weight < 0;
    const mark = met === 0 ? "·" : met === 1 ? (isFault ? "✗" : "✓") : met.toFixed(2).replace(/^0/, "");
    const kind = `button.verdict.${isFault ? "fault" : "merit"}${reason ? ".reasoned" : ""}`;
    return h("td.mark", h(kind, { title: words, "aria-label": words, style: { "--met": counted }, onclick }, mark));
  };
  return h("tr", h("td", weightOf(criterion)), h("td.criterion", criterionText(criterion), said), answers.map(cell));
}

/** Each output of rubrics, whether or not it was graded. */
function rubricTables(episode, samples) {
  const kept = (criterion) => h("tr", h("td", weightOf(criterion)), h("td.criterion", criterionText(criterion)));
  return [...mapOf(episode.rubrics)].map(([output, rubrics]) => {
    const proposals = samples.behind(output, "rubrics", rubrics.length);
    const block = (rubric, n) =>
      h(
        "tbody",
        h("tr.rubric", h("th", { colspan: 2 }, rubrics.length > 1 && `Rubric ${proposals[n].label}`)),
        rubric.criteria.map(kept),
        (rubric.rejected ?? []).map((criterion) => rejectedRow(criterion, 0)),
      );
    return h("table.verdicts", h("thead", h("tr", h("th.output", { colspan: 2 }, output))), rubrics.map(block));
  });
}
