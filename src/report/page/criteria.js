// Each criterion's life, from its proposal to its leaving the pool.

const STAGES = ["proposed", "rejected", "verified", "pooled", "retired", "evicted"];

const stageBadge = (stage) => h(`span.badge.${stage}`, stage);

/** Where it stands now: what last happened to it in the pool or, if it never got there, how far it came. */
function fateOf({ events }) {
  const stages = events.map(([, stage]) => stage);
  const inPool = stages.findLast((stage) => ["pooled", "retired", "evicted"].includes(stage));
  return inPool ?? ["verified", "rejected", "proposed"].find((stage) => stages.includes(stage));
}

function criteria(run, linkTo) {
  const { counts, is_whole: isWhole, lives } = run.detail.criteria;
  if (run.detail.are_deleted) return deletedNotice();
  if (!lives.length) return h("p.empty", "The episodes have no criterion that was proposed or pooled.");
  const order = ["retired", "evicted", "pooled", "verified", "rejected", "proposed"];
  const all = lives.map((life) => ({ ...life, fate: fateOf(life) }));
  all.sort((a, b) => order.indexOf(a.fate) - order.indexOf(b.fate) || b.events.length - a.events.length);

  function visit(task, [step, events]) {
    const onclick = linkTo(task, step);
    const when = onclick ? h("button.link", { onclick }, `step ${step}`) : h("span.hint", `step ${step}`);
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

  const filter = { fate: null, text: "" };
  const [listing, more, found] = [table(["", "Criterion", "Task", "Life"], []), h("div"), h("span.hint.found")];
  function change(changes) {
    const { fate, text } = Object.assign(filter, changes);
    const matches = all.filter(
      (life) => (fate ?? life.fate) === life.fate && `${life.task}\n${life.text}`.toLowerCase().includes(text),
    );
    put(found, matches.length === 1 ? "1 criterion" : `${count(matches.length)} criteria`);
    put(more, paged(listing.querySelector("tbody"), matches, row, 15));
  }
  change({});

  const fates = STAGES.filter((stage) => all.some(({ fate }) => fate === stage)).map((stage) => [
    stage,
    `Ended up ${stage}`,
  ]);
  const tasks = distinct(lives.map(({ task }) => task)).length;
  return [
    h(
      "div.stages",
      STAGES.map((stage) => h("div.card", h("b", count(counts[stage] ?? 0)), stageBadge(stage))),
    ),
    !isWhole &&
      h(
        "p.sample",
        `A sample: the list has criteria of ${plural(tasks, "task")}. The counts above are of the whole run.`,
      ),
    h(
      "div.controls",
      picker("Fate", [[null, "Any fate"], ...fates], null, (fate) => change({ fate })),
      searchBox("Criterion or task", (text) => change({ text })),
      found,
    ),
    h("div.card", listing, more),
  ];
}
