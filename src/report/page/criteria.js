// Each criterion's life, from its proposal to its leaving the pool.

const STAGES = ["proposed", "rejected", "verified", "pooled", "retired", "evicted"];

const stageBadge = (stage) => h(`span.badge.${stage}`, stage);

/** Where it stands now: what last happened to it in the pool or, if it never got there, how far it came. */
function fateOf({ events }) {
  const stages = events.map(([, stage]) => stage);
  const inPool = stages.findLast((stage) => ["pooled", "retired", "evicted"].includes(stage));
  return inPool ?? ["verified", "rejected", "proposed"].find((stage) => stages.includes(stage));
}

function criteria(run) {
  const { counts, is_whole: isWhole, lives } = run.detail.criteria;
  if (run.detail.are_deleted) return deletedNotice();
  if (!lives.length) return h("p.empty", "The episodes have no criterion that was proposed or pooled.");
  const order = ["retired", "evicted", "pooled", "verified", "rejected", "proposed"];
  const all = lives.map((life) => ({ ...life, fate: fateOf(life) }));
  all.sort((a, b) => order.indexOf(a.fate) - order.indexOf(b.fate) || b.events.length - a.events.length);

  const visits = new Map(run.detail.training.shown.map((episode) => [`${episode.step} ${episode.task}`, episode]));
  function visit(task, [step, events]) {
    const episode = visits.get(`${step} ${task}`);
    const when = episode ? episodeLink("a.link", run, episode, `step ${step}`) : h("span.hint", `step ${step}`);
    return h(
      "span.visit",
      when,
      events.map(([, stage]) => stageBadge(stage)),
    );
  }
  const row = (life) =>
    h(
      "tr",
      h("td", weightOf(life)),
      h("td.criterion", life.text, life.reason && h("div.reason", `When rejected: ${life.reason}`)),
      h("td.task", { title: life.task }, clipped(life.task, 24)),
      h(
        "td.life",
        [...groupBy(life.events, ([step]) => step)].map((events) => visit(life.task, events)),
        life.events_left_out > 0 && h("span.hint", `and ${plural(life.events_left_out, "more event")}`),
      ),
    );

  const found = h("span.hint.found");
  function listing() {
    const [fate, text] = [asked("fate"), asked("criterion").toLowerCase()];
    const matches = all.filter(
      (life) => (!fate || fate === life.fate) && `${life.task}\n${life.text}`.toLowerCase().includes(text),
    );
    put(found, matches.length === 1 ? "1 criterion" : `${count(matches.length)} criteria`);
    const rows = table(["Weight", "Criterion", "Task", "Life"], []);
    return [rows, paged(rows.querySelector("tbody"), matches, row, 15)];
  }

  const fates = STAGES.filter((stage) => all.some(({ fate }) => fate === stage)).map((stage) => [
    stage,
    `Ended up ${stage}`,
  ]);
  const also = { run: run.name };
  const tasks = distinct(lives.map(({ task }) => task)).length;
  return [
    h(
      "div.stages",
      STAGES.map((stage) =>
        h("div.card", h("b", count(counts[stage] ?? 0)), stageBadge(stage), h("div.hint", TERMS[stage])),
      ),
    ),
    !isWhole &&
      h(
        "p.sample",
        `A sample: the list has criteria of ${plural(tasks, "task")}. The counts above are of the whole run.`,
      ),
    h(
      "div.controls",
      picker("Fate", "fate", [["", "Any fate"], ...fates], { also, isOpen: true }),
      searchBox("Criterion or task", "criterion", also),
      found,
    ),
    view("div.card", ["fate", "criterion"], listing),
  ];
}
