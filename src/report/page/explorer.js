// Finds episodes by step, task and text.

const hasRejections = (episode) =>
  [...Object.values(episode.rubrics ?? {}), ...Object.values(episode.verdicts ?? {}).map(({ rubrics }) => rubrics)]
    .flat()
    .some((rubric) => rubric.rejected);

const KINDS = [
  [() => true, "All episodes"],
  [(episode) => !episode.isHeldOut, "Training"],
  [(episode) => episode.isHeldOut, "Held out"],
  [hasRejections, "With a rejected criterion"],
  [
    (episode) =>
      Object.values(episode.pool_changes ?? {})
        .flatMap(Object.values)
        .flat().length > 0,
    "With a pool change",
  ],
  [(episode) => episode.dropped, "Dropped"],
];

const stringsIn = (value) => (typeof value === "string" ? [value] : Object.values(value ?? {}).flatMap(stringsIn));

const deletedNotice = () =>
  h("p.empty", "This run's episodes were deleted. A sweep keeps them for every seed only with --keep all.");

/** A held-out task may have the id of a trained one. */
const taskOf = ({ task, isHeldOut }) => JSON.stringify([task, !!isHeldOut]);

/** Returns its content, and a function that goes to a visit if the page has it. */
function explorer(run) {
  const { training, held_out: heldOut } = run.detail;
  const episodes = [...training.shown, ...heldOut.shown.map((episode) => ({ ...episode, isHeldOut: true }))];
  episodes.sort((a, b) => !!a.isHeldOut - !!b.isHeldOut || a.step - b.step || a.slot - b.slot);
  if (run.detail.are_deleted) return { content: deletedNotice(), linkTo: () => null };
  if (!episodes.length) return { content: h("p.empty", "This run's folder has no episodes."), linkTo: () => null };

  const filter = { kind: KINDS[0][0], step: null, task: null, text: "" };
  const [list, more, found, detail] = [h("div"), h("div"), h("span.hint.found"), h("div.card.episode")];
  const buttons = new Map();
  function show(episode) {
    buttons.forEach((button, other) => button.setAttribute("aria-current", other === episode));
    put(detail, episode ? episodeView(run, episode) : h("p.empty", "No episode matches."));
  }
  function entry(episode) {
    const all = episode.score ?? Object.values(episode.rewards ?? {})[0]?.rewards;
    const values = all?.filter((value) => value !== null);
    const about = `${episode.isHeldOut ? "held out" : "step"} ${episode.step} · ${episode.task}`;
    const figure = episode.dropped ? h("b.bad", "dropped") : values && h("b", number(mean(values)));
    const button = h(
      "button.entry",
      { onclick: () => show(episode) },
      h("span.hint", h("span", about), figure),
      clipped(episode.question, 90),
    );
    buttons.set(episode, button);
    return button;
  }
  function change(changes) {
    const { kind, step, task, text } = Object.assign(filter, changes);
    const says = (episode) => (episode.words ??= stringsIn(episode).join("\n").toLowerCase()).includes(text);
    const matches = episodes.filter(
      (episode) =>
        kind(episode) &&
        (step ?? episode.step) === episode.step &&
        (task === null || task === taskOf(episode)) &&
        (!text || says(episode)),
    );
    buttons.clear();
    put(found, plural(matches.length, "episode"));
    put(more, paged(list, matches, entry, 100));
    show(matches[0]);
  }
  change({});

  const steps = distinct(episodes.map(({ step }) => step)).sort((a, b) => a - b);
  const { compare } = new Intl.Collator("en", { numeric: true });
  const tasks = [...groupBy(episodes, taskOf)]
    .sort(([, [a]], [, [b]]) => !!a.isHeldOut - !!b.isHeldOut || compare(a.task, b.task))
    .map(([key, [{ task, isHeldOut }]]) => [key, clipped(task, 40) + (isHeldOut ? " (held out)" : "")]);
  const logged = training.logged + heldOut.logged;
  const content = [
    episodes.length < logged &&
      h(
        "p.sample",
        `A sample: ${count(episodes.length)} of ${count(logged)} episodes, chosen by task. The option --megabytes makes room for more.`,
      ),
    h(
      "div.controls",
      picker(
        "Kind",
        KINDS.filter(([test]) => episodes.some(test)),
        filter.kind,
        (kind) => change({ kind }),
      ),
      picker("Step", [[null, "Any step"], ...steps.map((step) => [step, `Step ${step}`])], null, (step) =>
        change({ step }),
      ),
      picker("Task", [[null, "Any task"], ...tasks], null, (task) => change({ task })),
      searchBox("Search the text", (text) => change({ text })),
      found,
    ),
    h("div.explorer", h("div.card.list", list, more), detail),
  ];
  const visits = new Map(training.shown.map((episode) => [`${episode.step} ${episode.task}`, episode]));
  function linkTo(task, step) {
    const episode = visits.get(`${step} ${task}`);
    if (!episode) return null;
    return () => {
      show(episode);
      detail.scrollIntoView();
    };
  }
  return { content, linkTo };
}
