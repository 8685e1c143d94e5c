// One step's firings in time, and the chain of them that the step waited for.

const UPDATE = "(update)";

function timeline(run) {
  const { timelines } = run.detail;
  if (!timelines.length) return h("p.empty", "This run's folder has no trace.");
  const first = timelines.findLast((one) => one.commit) ?? timelines[0];
  const choice = (one) =>
    one.held_out
      ? [`eval.${one.step}`, `Evaluation at step ${one.step}`, one]
      : [`${one.step}`, `Step ${one.step}`, one];
  const choices = distinct([first, ...timelines]).map(choice);
  const hint = "A line is an episode. Orange is what the step waited for, and a percentage is a node's part in that.";
  return [
    h("div.controls", h("label", "One of those kept", picker("Step", "timeline", choices)), h("span.hint", hint)),
    view("div.card", ["timeline"], () => lanes(run, chosen("timeline", choices)[2])),
  ];
}

/** Back from the firing that ended last: to its latest input or, with none, to the episode that made room for it. */
function criticalPath(run, firings) {
  const episodes = groupBy(firings, ({ slot }) => slot);
  // Of firings that end together, the one that began later is downstream.
  const latest = (some) =>
    greatest(
      some.toSorted((a, b) => b.start - a.start),
      ({ end }) => end,
    );
  const endings = [...episodes.values()].map(latest);
  const path = new Set();
  for (let firing = latest(firings); firing && !path.has(firing);) {
    path.add(firing);
    const { node, slot, start } = firing;
    const sources = [...inputsOf(run, node).values()].map(nodeOf);
    const inputs = episodes.get(slot).filter((other) => sources.includes(other.node));
    firing = latest(inputs.length ? inputs : endings.filter((other) => other.slot < slot && other.end <= start));
  }
  return path;
}

function lanes(run, { firings: logged, commit, firings_left_out: leftOut }) {
  const firings = logged.map(([node, slot, start, end]) => ({ node, slot, start, end }));
  const path = criticalPath(run, firings);
  const slots = distinct(firings.map(({ slot }) => slot)).sort((a, b) => a - b);
  const rows = new Map(slots.map((slot, n) => [slot, n]));
  if (commit) {
    firings.push({ node: UPDATE, start: commit[0], end: commit[1] });
    path.add(firings.at(-1));
  }
  firings.sort((a, b) => a.start - b.start);
  const began = firings[0].start;
  const length = greatest(firings, ({ end }) => end).end - began || 1;
  const time = (microseconds) => duration(microseconds / 1e6);

  const nodes = [...groupBy(firings, ({ node }) => node)].map(([name, all]) => {
    const critical = all.filter((firing) => path.has(firing));
    return { name, all, critical, waited: sum(critical.map(({ start, end }) => end - start)) };
  });
  const bar = (firing) => {
    const { node, slot, start, end } = firing;
    const height = node === UPDATE ? 100 : 100 / slots.length;
    const style = {
      left: `${(100 * (start - began)) / length}%`,
      width: `${(100 * (end - start)) / length}%`,
      top: `${(rows.get(slot) ?? 0) * height}%`,
      height: `${height}%`,
    };
    const title = `${node}${node === UPDATE ? "" : `, episode ${slot}`}: ${time(end - start)}`;
    return h(path.has(firing) ? "i.critical" : "i", { style, title });
  };
  const lane = ({ name, all, waited }) => [
    h("div.name", { title: name }, name),
    // Nodes that take no time to speak of get less room.
    h(
      name !== UPDATE && all.some(({ start, end }) => end - start > length / 100) ? "div.lane" : "div.lane.slight",
      all.map(bar),
    ),
    h("div.number", waited >= length / 200 && percent(waited / length)),
  ];
  const worst = greatest(nodes, ({ waited }) => waited);
  const ticks = [0, 0.5, 1].map((share) => h("span", share ? time(share * length) : "0"));
  return [
    h(
      "p.bottleneck",
      "The bottleneck is ",
      h("b", worst.name === UPDATE ? "the update" : worst.name),
      `: ${percent(worst.waited / length)} of the ${time(length)}, for ${plural(slots.length, "episode")}.`,
    ),
    leftOut > 0 &&
      h("p.sample", `A sample: the last ${plural(leftOut, "firing")} did not fit, so the path is incomplete.`),
    h("div.lanes", nodes.map(lane), h("div"), h("div.ticks", ticks), h("div")),
  ];
}
