// One task's answers side by side: a column for each run and a row for each step, or the other way round.

const ANSWER_CHOICES = [
  ["", "The first answer", (answers) => answers.slice(0, 1)],
  ["best", "The best answer", (answers) => [greatest(answers, (answer) => answer.mark ?? -Infinity)]],
  ["worst", "The worst answer", (answers) => [greatest(answers, (answer) => -(answer.mark ?? Infinity))]],
  ["all", "Every answer", (answers) => answers],
];
const COLUMN_CHOICES = [
  ["", "Runs across, steps down"],
  ["steps", "Steps across, runs down"],
];

function acrossSteps() {
  const visits = detailed.flatMap((run) => run.episodes.map((episode) => ({ run, episode })));
  if (!visits.length) return h("p.empty", "The page has no episodes.");
  const byTask = groupBy(visits, ({ episode }) => taskOf(episode));
  const [busiest] = greatest([...byTask], ([, all]) => all.length);
  const tasks = taskChoices(visits.map(({ episode }) => episode));
  const choices = [...tasks.filter(([key]) => key === busiest), ...tasks.filter(([key]) => key !== busiest)];
  const hasRuns = distinct(visits.map(({ run }) => run)).length > 1;
  const task = () => asked("compare") || busiest;
  return [
    h(
      "div.controls",
      picker("Side by side", "compare", choices, { isOpen: true }),
      picker("Answers shown", "answers", ANSWER_CHOICES),
      hasRuns && picker("Layout", "columns", COLUMN_CHOICES),
      h("span.hint", "Runs with different rewards can't be ranked by them."),
    ),
    follow(h("div.card.across"), ["compare", "answers", "columns"], (card) => {
      card.dataset.task = task();
      put(card, byTask.has(task()) ? visitGrid(byTask.get(task())) : h("p.empty", "This page lacks that task."));
    }),
  ];
}

function visitGrid(visits) {
  const { question } = visits[0].episode;
  const runs = {
    all: distinct(visits.map(({ run }) => run)),
    of: ({ run }) => run,
    name: (run) => [swatch(groups.find((group) => group.runs.includes(run)).colour), run.name],
  };
  const steps = {
    all: distinct(visits.map(({ episode }) => episode.step)).sort((a, b) => a - b),
    of: ({ episode }) => episode.step,
    name: (step) => `Step ${step}`,
  };
  const [across, down] = runs.all.length === 1 || asked("columns") === "steps" ? [steps, runs] : [runs, steps];
  const byRow = groupBy(visits, down.of);
  function row(key) {
    const cells = groupBy(byRow.get(key), across.of);
    const cell = (column) => cells.get(column)?.map((visit) => visitView(visit, question)) ?? h("span.hint", "–");
    return h(
      "tr",
      h("th", down.name(key)),
      across.all.map((column) => h("td", cell(column))),
    );
  }
  const [body, headings] = [h("tbody"), across.all.map((column) => h("th", across.name(column)))];
  const more = paged(body, down.all, row, 12);
  return [
    h("div.text.asked", question),
    h(
      "div.scroll",
      h("table", { style: { "--columns": headings.length } }, h("thead", h("tr", h("td"), headings)), body),
    ),
    more,
  ];
}

function visitView({ run, episode }, question) {
  const samples = samplesOf(run, episode);
  const rewards = rewardsOf(run, episode, samples);
  const answers = samples.answers.map((sample) => ({ sample, ...standingOf(sample, episode, samples, rewards) }));
  const marks = answers.map(({ mark }) => mark).filter((mark) => mark != null);
  const about = [
    plural(answers.length, "answer"),
    marks.length > 0 && `mean ${episode.score ? "score" : "reward"} ${number(mean(marks))}`,
  ];
  const shown = answers.length ? chosen("answers", ANSWER_CHOICES)[2](answers) : [];
  return [
    episodeLink("a.link", run, episode, about.filter(Boolean).join(", ")),
    episode.dropped && h("b.bad", " dropped"),
    // Runs of different data may use the same id.
    episode.question !== question && h("div.text.asked", episode.question),
    shown.map(({ sample, figures }) => sampleCard(sample, figures)),
  ];
}
