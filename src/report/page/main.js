// Lays out the page.

const SECTIONS = {
  curves: "Curves",
  wiring: "Wiring",
  timeline: "Timeline",
  episodes: "Episodes",
  criteria: "Criteria",
  task: "Side by side",
};
const section = (id, ...content) => h("section", { id }, h("h2", SECTIONS[id]), content);

const openRun = () => (asked("run") ? detailed.find(({ name }) => name === asked("run")) : detailed[0]);

function runDetails() {
  const run = openRun();
  const lacking = () => h("p.empty", `This page has no details of the run “${clipped(asked("run"), 80)}”.`);
  const parts = Object.entries({ wiring, timeline, episodes: explorer, criteria });
  return parts.map(([id, draw]) => section(id, run ? draw(run) : lacking()));
}

function runPicker() {
  const choices = detailed.map(({ name }) => [name, name]);
  const select = picker("Run", "run", choices, { also: { episode: "", timeline: "" }, isOpen: true });
  return follow(h("label", "In detail", select), ["run"], (label) => {
    label.hidden = page.runs.length === 1 && !!openRun();
  });
}

/** What is open by default may be something else once there are more runs and episodes. */
function pinned() {
  const run = openRun();
  const episode = run && openEpisode(run);
  const compare = document.querySelector(".across")?.dataset.task;
  const changes = Object.entries({ run: run?.name, episode: episode && idOf(episode), compare });
  return {
    changes: Object.fromEntries(changes.filter(([, value]) => value)),
    held: episode && { run: run.name, episode },
  };
}

document.title = `${page.title} · Rubrium`;
document.body.append(
  h(
    "nav",
    h("b", "Rubrium"),
    Object.entries(SECTIONS).map(([id, title]) => link("a", id, {}, title)),
    page.beacon && liveStatus(pinned),
    runPicker(),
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
    view("div", ["run"], runDetails),
    section("task", acrossSteps()),
    h(
      "details.card",
      h("summary", "The scenario, as resolved"),
      view("pre", ["run"], () => openRun()?.detail.scenario_text),
    ),
    h("footer.hint", `Written by Rubrium ${page.version}. Drawn with uPlot and dagre.`),
  ),
);
obeyAddress();
returnToPlace();
