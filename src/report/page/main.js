// Lays out the page.

const SECTIONS = {
  curves: "Curves",
  wiring: "Wiring",
  timeline: "Timeline",
  episodes: "Episodes",
  criteria: "Criteria",
};
const section = (id, ...content) => h("section", { id }, h("h2", SECTIONS[id]), content);

const detailed = page.runs.filter((run) => run.detail);
const details = h("div");

function showRun(run) {
  const episodes = explorer(run);
  put(
    details,
    h("div.pair", section("wiring", wiring(run)), section("timeline", timeline(run))),
    section("episodes", episodes.content),
    section("criteria", criteria(run, episodes.linkTo)),
    h("details.card", h("summary", "The scenario, as resolved"), h("pre", run.detail.scenario_text)),
  );
}

document.title = `${page.title} · Rubrium`;
document.body.append(
  h(
    "nav",
    h("b", "Rubrium"),
    Object.entries(SECTIONS).map(([id, title]) => h("a", { href: `#${id}` }, title)),
    page.runs.length > 1 &&
      h(
        "label",
        "In detail",
        picker(
          "Run",
          detailed.map((run) => [run, run.name]),
          detailed[0],
          showRun,
        ),
      ),
  ),
  h(
    "main",
    h("h1", page.title),
    page.runs.some((run) => run.simulated) &&
      h("p.warning", "The models are simulated. These results are no evidence about real ones."),
    warnings(),
    summary(),
    section("curves", curves()),
    detailed.length < page.runs.length &&
      h(
        "p.sample",
        `A sample: what follows is there for ${detailed.length} of the ${page.runs.length} runs. A report on one run's folder shows any other.`,
      ),
    details,
    h("footer.hint", `Written by Rubrium ${page.version}. Drawn with uPlot and dagre.`),
  ),
);
showRun(detailed[0]);
