// One episode: its answers beside their verdicts, and how each reward came about.

/** Labels an episode's samples, and works out from the wiring whose samples an output has an entry for. */
function samplesOf(run, episode) {
  const labelled = (samples, letter) => (samples ?? []).map((sample, n) => ({ ...sample, label: `${letter}${n + 1}` }));
  const [answers, proposals] = [labelled(episode.answers, "A"), labelled(episode.proposals, "P")];
  const byNode = groupBy([...answers, ...proposals], ({ node }) => node);
  const inputs = (output) => [...inputsOf(run, nodeOf(output)).values()].map(nodeOf);

  /** Follows the input `port` upstream, or every input of a node that lacks it, to the nearest `count` samples. */
  function behind(output, port, count) {
    const reached = new Set([output]);
    for (const from of reached) {
      // A conversation's other speakers go by their ports.
      const own = byNode.get(from) ?? byNode.get(nodeOf(from));
      if (own?.length === count) return own;
      const wired = inputsOf(run, nodeOf(from));
      (wired.has(port) ? [wired.get(port)] : [...wired.values()]).forEach((next) => reached.add(next));
    }
    return Array.from({ length: count }, (_, n) => ({ label: String(n + 1) }));
  }
  return { answers, proposals, inputs, behind };
}

function rewardsOf(run, episode, samples) {
  const learned = [...mapOf(episode.advantages)].flatMap(([learner, ports]) =>
    [...mapOf(ports)].map(([port, values]) => ({ source: nodeOf(inputsOf(run, learner).get(port)), values })),
  );
  return [...mapOf(episode.rewards)].map(([output, { rewards, terms }]) => ({
    output,
    rewards,
    terms: [...mapOf(terms)],
    node: run.nodes.get(nodeOf(output)),
    samples: samples.behind(output, "samples", rewards.length),
    advantages: learned.filter(({ source }) => source === nodeOf(output)).map(({ values }) => values),
  }));
}

const tinted = (value, tag) => h(`${tag}${value > 0 ? ".good" : value < 0 ? ".bad" : ""}`, signed(value));

function rewardTable({ output, rewards, terms, node, samples, advantages }) {
  const [formulas, inputs] = [mapOf(node?.terms), mapOf(node?.inputs)];
  const meaning = (name) =>
    formulas.has(name) ? `= ${formulas.get(name)}` : inputs.has(name) && `from ${inputs.get(name)}`;
  const row = (kind, name, formula, cells) => h(kind, h("th.name", name, formula && h("code", formula)), cells);
  const cells = (values) => values.map((value) => h("td.number", number(value)));
  const rows = [
    terms.map(([name, values]) => row("tr", name, meaning(name), cells(values))),
    row("tr.total", "reward", node?.formula != null && `= ${node.formula}`, cells(rewards)),
    advantages.map((values) =>
      row(
        "tr",
        "advantage",
        null,
        values.map((value) => tinted(value, "td.number")),
      ),
    ),
  ];
  return h("div.reward", table([output, ...samples.map(({ label }) => `#${label}`)], rows));
}

const thinkingView = ({ thinking }) => thinking && h("details", h("summary", "Thinking"), h("div.text", thinking));
const textView = ({ text }) => (text ? h("div.text", text) : h("div.hint", "No text"));

function turnView(turn) {
  const callView = (call) =>
    h(
      "details.call",
      { open: call.result.length < 300 },
      h(
        "summary",
        h("code", call.name ? `${call.name} ${JSON.stringify(call.arguments)}` : "A malformed call"),
        call.failed && h("b.bad", " failed"),
      ),
      h("div.text", call.result),
    );
  return h(
    `div.turn${turn.speaker === "assistant" ? "" : ".other"}`,
    h("div.hint", turn.speaker),
    thinkingView(turn),
    (turn.text || !turn.calls.length) && textView(turn),
    turn.calls.map(callView),
  );
}

function sampleCard(sample, figures, showsNode) {
  const about = [
    showsNode && sample.node,
    plural(sample.tokens, "token"),
    sample.truncated && "cut short",
    sample.true_quality != null && `true quality ${number(sample.true_quality)}`,
  ];
  return h(
    "article.sample-card",
    h("header", h("b", sample.label), h("span.hint", about.filter(Boolean).join(" · ")), h("span.figures", figures)),
    sample.turns ? sample.turns.map(turnView) : [thinkingView(sample), textView(sample)],
  );
}

/** A sample's figures, and the one that it is ranked by: its held-out score, or else its reward. */
function standingOf(sample, episode, { answers }, rewards) {
  const score = episode.score?.length === answers.length ? episode.score[answers.indexOf(sample)] : null;
  const group = rewards.findLast((group) => group.samples.includes(sample));
  const index = group?.samples.indexOf(sample);
  const figures = [
    score != null && h("span", "score ", h("b", number(score))),
    group && h("span", "reward ", h("b", number(group.rewards[index]))),
    group?.advantages.map((values) => h("span", "advantage ", tinted(values[index], "b"))),
  ];
  return { figures, mark: episode.score ? score : group?.rewards[index] };
}

function episodeView(run, episode) {
  const samples = samplesOf(run, episode);
  const rewards = rewardsOf(run, episode, samples);
  const figures = (sample) => standingOf(sample, episode, samples, rewards).figures;
  const cardsOf = (all) =>
    new Map(all.map((sample) => [sample, sampleCard(sample, figures(sample), all[0].node !== all.at(-1).node)]));
  const cards = cardsOf(samples.answers);
  const answers = h("div.answers", [...cards.values()]);
  const pick = (picked) => {
    cards.forEach((card, sample) => card.classList.toggle("picked", sample === picked));
    answers.scrollTo({ top: cards.get(picked)?.offsetTop, behavior: "smooth" });
  };
  const verdicts = verdictTables(episode, samples, pick);
  const hasReasons = Object.values(episode.verdicts ?? {}).some(({ rubrics }) =>
    rubrics.some(({ reasons }) => reasons),
  );
  const changes = [...mapOf(episode.pool_changes)].flatMap(([node, { retired, added, evicted }]) =>
    Object.entries({ retired, pooled: added, evicted }).flatMap(([stage, criteria]) =>
      criteria.map((criterion) =>
        h("li", stageBadge(stage), weightOf(criterion), " ", criterionText(criterion), h("span.hint", ` by ${node}`)),
      ),
    ),
  );
  const scores = [...mapOf(episode.scores)].map(([output, values]) =>
    h(
      "tr",
      h("th.name", output),
      values.map((value) => h("td.number", number(value))),
    ),
  );
  const fold = (title, content, open) => content.length > 0 && h("details", { open }, h("summary", title), content);
  const nestedView = (nested) =>
    h(
      "details.nested",
      h("summary", h("b", nested.task.slice(episode.task.length + 1)), " ", clipped(nested.question, 90)),
      episodeView(run, { ...nested, isHeldOut: episode.isHeldOut }),
    );
  const { dropped } = episode;
  return [
    h("h3", `${episode.isHeldOut ? "Held out at step" : "Step"} ${episode.step} · task ${episode.task}`),
    dropped && h("p.warning", `Dropped at ${dropped.node} (${dropped.cause}): ${dropped.detail}`),
    episode.declined && h("p.warning", "The learner declined this episode."),
    h("div.text.question", episode.question),
    h(
      "div.beside",
      cards.size > 0 &&
        h(
          "div",
          h("h4", "Answers"),
          glossary(episode.score && "score", samples.answers[0].true_quality != null && "true quality"),
          answers,
        ),
      verdicts.length > 0 &&
        h(
          "div",
          h("h4", "Verdicts", hasReasons && h("span.hint", " Click one for the judge's reason.")),
          verdictGlossary(episode, verdicts),
          verdicts,
        ),
    ),
    rewards.length > 0 && [
      h("h4", "Rewards"),
      glossary("reward", rewards.some(({ advantages }) => advantages.length) && "advantage"),
      rewards.map(rewardTable),
    ],
    changes.length > 0 && [
      h("h4", "Changes to the pool"),
      glossary(...STAGES.filter((stage) => changes.some((change) => change.firstChild.textContent === stage))),
      h("ul.changes", changes),
    ],
    episode.nested && [h("h4", "Nested episodes"), episode.nested.map(nestedView)],
    fold("Proposals as written", [...cardsOf(samples.proposals).values()]),
    fold("Rubrics, node by node", rubricTables(episode, samples), !verdicts.length),
    fold("Scores", scores.length ? [h("div.scroll", h("table", scores))] : []),
    fold("The whole record", [h("pre", JSON.stringify({ ...episode, isHeldOut: undefined }, null, 1))]),
  ];
}
