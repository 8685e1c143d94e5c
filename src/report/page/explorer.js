// Finds episodes by step, task and text.

const hasRejections = (episode) =>
  [...Object.values(episode.rubrics ?? {}), ...Object.values(episode.verdicts ?? {}).map(({ rubrics }) => rubrics)]
    .flat()
    .some((rubric) => rubric.rejected);

const hasPoolChanges = (episode) => Object.values(episode.pool_changes ?? {}).some((all) => stringsIn(all).length);

const KINDS = [
  ["", "All episodes", () => true],
  ["training", "Training", (episode) => !episode.isHeldOut],
  ["held-out", "Held out", (episode) => episode.isHeldOut],
  ["rejected", "With a rejected criterion", hasRejections],
  ["pool", "With a pool change", hasPoolChanges],
  ["dropped", "Dropped", (episode) => episode.dropped],
];

const stringsIn = (value) => (typeof value === "string" ? [value] : Object.values(value ?? {}).flatMap(stringsIn));

/** What the answering model wrote itself: not what a tool or another speaker said to it. */
function answerTexts({ answers, nested }) {
  const turns = (answers ?? []).flatMap(
    (answer) => answer.turns?.filter(({ speaker }) => speaker === "assistant") ?? [answer],
  );
  const said = turns.map(({ text, thinking, calls }) => [text, thinking, calls?.map((call) => call.arguments)]);
  return [said, nested?.map(answerTexts)];
}

/** Each with what it searches, and what that was for each episode. */
const SCOPES = [
  ["", "in everything", (episode) => episode, new WeakMap()],
  ["answers", "in answers", answerTexts, new WeakMap()],
  ["questions", "in questions", (episode) => episode.question, new WeakMap()],
];

const FILTERS = ["kind", "step", "task", "search", "in"];

function matchingEpisodes(run) {
  const [[, , isOfKind], [, , textOf, texts]] = [chosen("kind", KINDS), chosen("in", SCOPES)];
  const [step, task, search] = [asked("step"), asked("task"), asked("search").toLowerCase()];
  function says(episode) {
    if (!texts.has(episode)) texts.set(episode, stringsIn(textOf(episode)).join("\n").toLowerCase());
    return texts.get(episode).includes(search);
  }
  return run.episodes.filter(
    (episode) =>
      isOfKind(episode) &&
      (!step || step === String(episode.step)) &&
      (!task || task === taskOf(episode)) &&
      (!search || says(episode)),
  );
}

/** The one in the address, or else the first that matches. One that was open when a refresh lost it is still held. */
function openEpisode(run) {
  if (!asked("episode")) return matchingEpisodes(run)[0];
  const { held } = arrivedWith;
  return [...run.episodes, ...(held?.run === run.name ? [held.episode] : [])].find(
    (episode) => idOf(episode) === asked("episode"),
  );
}

function episodeLink(spec, run, episode, ...content) {
  const unfiltered = Object.fromEntries(FILTERS.map((key) => [key, ""]));
  return link(spec, "episodes", { ...unfiltered, run: run.name, episode: idOf(episode) }, content);
}

const deletedNotice = () =>
  h("p.empty", "This run's episodes were deleted. A sweep keeps them for every seed only with --keep all.");

function taskChoices(episodes) {
  const { compare } = new Intl.Collator("en", { numeric: true });
  return [...groupBy(episodes, taskOf)]
    .sort(([, [a]], [, [b]]) => !!a.isHeldOut - !!b.isHeldOut || compare(a.task, b.task))
    .map(([key, [{ task, isHeldOut }]]) => [key, clipped(task, 40) + (isHeldOut ? " (held out)" : "")]);
}

function episodeDetail(run) {
  const episode = openEpisode(run);
  const why = "It may be outside the sample, which --megabytes enlarges, or a resume may have cut it from the log.";
  if (!episode) return h("p.empty", asked("episode") ? `This page lacks that episode. ${why}` : "No episode matches.");
  return [
    !run.episodes.includes(episode) && h("p.sample", `This episode has left the page, and is shown as it was. ${why}`),
    h(
      "div.links",
      link("a.link", "task", { compare: taskOf(episode) }, "This task side by side"),
      link("a.link", "episodes", { run: run.name, episode: idOf(episode) }, "Link to this episode"),
    ),
    episodeView(run, episode),
  ];
}

function episodeList(run, found) {
  const [entries, buttons] = [h("div"), new Map()];
  let open;
  function entry(episode) {
    const values = marksOf(episode)?.filter((value) => value !== null);
    const about = `${episode.isHeldOut ? "held out" : "step"} ${episode.step} · ${episode.task}`;
    const figure = episode.dropped ? h("b.bad", "dropped") : values && h("b", number(mean(values)));
    const onclick = () => go({ run: run.name, episode: idOf(episode) }, entries);
    const button = h(
      "button.entry",
      { onclick, "aria-current": String(episode === open) },
      h("span.hint", h("span", about), figure),
      clipped(episode.question, 90),
    );
    buttons.set(episode, button);
    return button;
  }
  const matches = matchingEpisodes(run);
  const more = paged(entries, matches, entry, 100);
  put(found, plural(matches.length, "episode"));
  follow(entries, ["episode"], () => {
    open = openEpisode(run);
    more.showAtLeast(matches.indexOf(open) + 1);
    buttons.forEach((button, episode) => button.setAttribute("aria-current", episode === open));
    afterDrawing(() => {
      const [list, top] = [entries.parentElement, buttons.get(open)?.offsetTop];
      if (top < list.scrollTop || top >= list.scrollTop + list.clientHeight) list.scrollTop = top;
    });
  });
  return [entries, more];
}

function explorer(run) {
  const { episodes, detail } = run;
  if (detail.are_deleted) return deletedNotice();
  if (!episodes.length && !openEpisode(run)) return h("p.empty", "This run's folder has no episodes.");

  const steps = distinct(episodes.map(({ step }) => step)).sort((a, b) => a - b);
  const logged = detail.training.logged + detail.held_out.logged;
  const also = { run: run.name, episode: "" };
  const filter = (label, key, choices) => picker(label, key, choices, { also, isOpen: true });
  const kinds = KINDS.filter(([name, , test]) => !name || name === asked("kind") || episodes.some(test));
  const found = h("span.hint.found");
  return [
    episodes.length < logged &&
      h(
        "p.sample",
        `A sample: ${count(episodes.length)} of ${count(logged)} episodes, chosen by task. The option --megabytes makes room for more.`,
      ),
    h(
      "div.controls",
      filter("Kind", "kind", kinds),
      filter("Step", "step", [["", "Any step"], ...steps.map((step) => [String(step), `Step ${step}`])]),
      filter("Task", "task", [["", "Any task"], ...taskChoices(episodes)]),
      searchBox("Search the text", "search", also),
      picker("Where to search", "in", SCOPES, { also }),
      found,
      h("span.hint", "Each is listed with its answers' mean score or reward."),
    ),
    h(
      "div.explorer",
      view("div.card.list", FILTERS, () => episodeList(run, found)),
      view("div.card.episode", [...FILTERS, "episode"], () => episodeDetail(run)),
    ),
  ];
}
