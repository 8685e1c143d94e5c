//! What became of each criterion that a model proposed or a pool held.

use std::{collections::HashSet, iter::repeat};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::sample::ByTask;

/// A longer life keeps its beginning and its end.
const MOST_EVENTS: usize = 40;

/// The parts of an episode's record that criteria show in.
#[derive(Deserialize)]
pub struct Traces {
    task: String,
    step: u64,
    #[serde(default)]
    proposals: Vec<Sample>,
    #[serde(default)]
    rubrics: IndexMap<String, Vec<Rubric>>,
    #[serde(default)]
    verdicts: IndexMap<String, Verdicts>,
    #[serde(default)]
    pool_changes: IndexMap<String, PoolChange>,
}

#[derive(Deserialize)]
struct Sample {
    node: String,
}

#[derive(Deserialize)]
struct Verdicts {
    rubrics: Vec<Rubric>,
}

#[derive(Deserialize)]
struct Rubric {
    origin: String,
    criteria: Vec<Criterion>,
    #[serde(default)]
    rejected: Vec<Criterion>,
}

#[derive(Deserialize)]
struct Criterion {
    text: String,
    weight: f64,
    reason: Option<String>,
}

/// The text and the bits of the weight. The same words with another weight are another criterion, with its own fate.
type Key<T> = (T, u64);

impl Criterion {
    fn key(&self) -> Key<&str> {
        (&self.text, self.weight.to_bits())
    }
}

#[derive(Deserialize)]
struct PoolChange {
    retired: Vec<Criterion>,
    added: Vec<Criterion>,
    evicted: Vec<Criterion>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    Proposed,
    Rejected,
    Verified,
    Retired,
    Pooled,
    Evicted,
}

/// A criterion of one task, since each task has its own pool.
#[derive(Serialize)]
struct Life {
    task: String,
    text: String,
    weight: f64,
    events: Vec<(u64, Stage)>,
    events_left_out: usize,
    /// Why it was last rejected.
    reason: Option<String>,
}

pub struct Lives {
    /// How many times a criterion reached each stage in an episode, over all the tasks.
    counts: IndexMap<Stage, usize>,
    tasks: ByTask<IndexMap<Key<String>, Life>>,
    bytes: usize,
    /// Whether a task had more criteria than fit.
    overflowed: bool,
}

impl Traces {
    /// Each stage that a criterion reached, once, in the order of the nodes.
    fn events(&self) -> IndexMap<(Key<&str>, Stage), &Criterion> {
        let mut events = IndexMap::new();
        let sent = self.rubrics.iter().map(|(output, rubrics)| {
            let node = output.split('.').next();
            (rubrics, self.proposals.iter().all(|sample| Some(sample.node.as_str()) != node))
        });
        let graded = self.verdicts.values().map(|verdicts| (&verdicts.rubrics, false));
        // Rejections travel on with their rubrics, so each is weighed only where it first shows.
        let mut rejections = HashSet::new();
        for (rubrics, is_filter) in sent.chain(graded) {
            let earlier = events.len();
            let proposals = rubrics.iter().filter(|rubric| rubric.origin != "given");
            for criterion in proposals.flat_map(|rubric| &rubric.criteria) {
                let proposed = events.entry((criterion.key(), Stage::Proposed));
                let is_passed_on = is_filter && proposed.index() < earlier;
                proposed.or_insert(criterion);
                events.extend(is_passed_on.then_some(((criterion.key(), Stage::Verified), criterion)));
            }
            let kept: HashSet<_> = rubrics.iter().flat_map(|rubric| &rubric.criteria).map(Criterion::key).collect();
            for (rubric, criterion) in rubrics.iter().flat_map(|rubric| repeat(rubric).zip(&rubric.rejected)) {
                let key = criterion.key();
                // A merged rubric counts as given, whatever went into it.
                let is_proposal = rubric.origin != "given" || events.contains_key(&(key, Stage::Proposed));
                if is_proposal && rejections.insert((key, &criterion.reason)) && !kept.contains(&key) {
                    events.extend([Stage::Proposed, Stage::Rejected].map(|stage| ((key, stage), criterion)));
                }
            }
        }
        for PoolChange { retired, added, evicted } in self.pool_changes.values() {
            for (stage, criteria) in [(Stage::Retired, retired), (Stage::Pooled, added), (Stage::Evicted, evicted)] {
                events.extend(criteria.iter().map(|criterion| ((criterion.key(), stage), criterion)));
            }
        }
        events
    }
}

impl Life {
    fn new(task: &str, Criterion { text, weight, .. }: &Criterion) -> Self {
        let (task, text) = (task.to_owned(), text.clone());
        Self { task, text, weight: *weight, events: Vec::new(), events_left_out: 0, reason: None }
    }

    fn add(&mut self, step: u64, stage: Stage, criterion: &Criterion) {
        if self.events.len() == MOST_EVENTS {
            // What happened in the pool is the last to go.
            let is_minor = |n: &usize| matches!(self.events[*n].1, Stage::Proposed | Stage::Verified | Stage::Rejected);
            self.events.remove((MOST_EVENTS / 4..MOST_EVENTS).find(is_minor).unwrap_or(MOST_EVENTS / 2));
            self.events_left_out += 1;
        }
        self.events.push((step, stage));
        if stage == Stage::Rejected {
            self.reason.clone_from(&criterion.reason);
        }
    }

    /// About what it takes in the page.
    fn bytes(&self) -> usize {
        80 + self.task.len() + self.text.len() + self.reason.as_ref().map_or(0, String::len) + 16 * self.events.len()
    }
}

impl Lives {
    pub fn new(bytes: usize) -> Self {
        Self { counts: IndexMap::new(), tasks: ByTask::new(bytes), bytes, overflowed: false }
    }

    pub fn add(&mut self, episode: Traces) {
        let events = episode.events();
        events.keys().for_each(|(_, stage)| *self.counts.entry(*stage).or_default() += 1);
        self.tasks.update(&episode.task, IndexMap::new, |lives| {
            let bytes = |lives: &IndexMap<Key<String>, Life>| lives.values().map(Life::bytes).sum();
            let is_full = bytes(lives) > self.bytes;
            for (((text, weight), stage), criterion) in events {
                let key = (text.to_owned(), weight);
                if is_full && !lives.contains_key(&key) {
                    self.overflowed = true;
                    continue;
                }
                let life = lives.entry(key).or_insert_with(|| Life::new(&episode.task, criterion));
                life.add(episode.step, stage, criterion);
            }
            bytes(lives)
        });
    }

    pub fn finish(self) -> Criteria {
        let is_whole = self.tasks.has_every_task() && !self.overflowed;
        let lives = self.tasks.into_entries().flat_map(IndexMap::into_values).collect();
        Criteria { counts: self.counts, is_whole, lives }
    }
}

#[derive(Serialize)]
pub struct Criteria {
    counts: IndexMap<Stage, usize>,
    is_whole: bool,
    lives: Vec<Life>,
}
