// What the page's marks and words mean. Each is shown beside the first thing that uses it.

const TERMS = {
  "A1, A2": "the answers",
  "P1, P2": "the proposed rubrics",
  score: "the held-out answer's grade, which nothing learns from",
  "true quality": "how good an answer really is, which only a simulation knows",
  reward: "what the formula makes of the terms above it",
  advantage: "the reward against the others in its row: training moves towards + and away from −",
  proposed: "a model wrote it",
  rejected: "a node threw it out",
  verified: "a node that didn't write it passed it on",
  pooled: "kept for its task's later visits",
  retired: "taken out of the pool by the scheme, as when every answer gets it right",
  evicted: "pushed out of a full pool",
  "held out": "episodes of evaluations, which are not trained on",
  dropped: "episodes that could not be finished, and changed nothing",
  "training tokens": "every node's prompts and outputs, outside evaluations",
  "held-out score": "at the first evaluation → at the last",
  "± 95%": "Student's interval over the seeds",
  "against the first": "the difference from the first row, seed by seed; bold if its interval leaves out 0",
  queued: "the share of a node's time spent waiting for a model",
};

/** An entry is a term, or a pair of a mark and its meaning. Anything false is left out. */
function glossary(...entries) {
  const pairs = entries.filter(Boolean).map((entry) => (Array.isArray(entry) ? entry : [entry, TERMS[entry]]));
  const item = ([mark, meaning]) => h("div", h("dt", mark), h("dd", meaning));
  return pairs.length > 0 && h("dl.glossary", pairs.map(item));
}
