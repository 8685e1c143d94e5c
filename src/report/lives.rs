//! What became of each criterion that a model proposed or a pool held.

use std::{collections::HashSet, iter::repeat};

use indexmap::IndexMap;
use rubrium_actors::{Criterion, Origin, PoolChange, Rejected, run_folder::EpisodeRecord};
use serde::Serialize;

use super::sample::ByTask;

/// A longer life keeps its beginning and its end.
const MOST_EVENTS: usize = 40;

/// The text and the bits of the weight. The same words with another weight are another criterion, with its own fate.
type Key<T> = (T, u64);

fn key(criterion: &Criterion) -> Key<&str> {
    (&criterion.text, criterion.weight.to_bits())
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

/// Each stage that a criterion reached, once, in the order of the nodes. A rejection has its reason.
fn events(episode: &EpisodeRecord) -> IndexMap<(Key<&str>, Stage), Option<&String>> {
    let mut events = IndexMap::new();
    let sent = episode.rubrics.iter().map(|(output, rubrics)| {
        let node = output.split('.').next();
        (Vec::from_iter(rubrics.iter()), episode.proposals.iter().all(|sample| Some(sample.node.as_str()) != node))
    });
    let graded = episode
        .verdicts
        .values()
        .map(|verdicts| (verdicts.rubrics.iter().map(|graded| &graded.rubric).collect(), false));
    // Rejections travel on with their rubrics, so each is weighed only where it first shows.
    let mut rejections = HashSet::new();
    for (rubrics, is_filter) in sent.chain(graded) {
        let earlier = events.len();
        let proposals = rubrics.iter().filter(|rubric| rubric.origin != Origin::Given);
        for key in proposals.flat_map(|rubric| &rubric.criteria).map(key) {
            let proposed = events.entry((key, Stage::Proposed));
            let is_passed_on = is_filter && proposed.index() < earlier;
            proposed.or_insert(None);
            events.extend(is_passed_on.then_some(((key, Stage::Verified), None)));
        }
        let kept: HashSet<_> = rubrics.iter().flat_map(|rubric| &rubric.criteria).map(key).collect();
        for (rubric, Rejected { criterion, reason }) in
            rubrics.iter().flat_map(|&rubric| repeat(rubric).zip(&rubric.rejected))
        {
            let key = key(criterion);
            // A merged rubric counts as given, whatever went into it.
            let is_proposal = rubric.origin != Origin::Given || events.contains_key(&(key, Stage::Proposed));
            if is_proposal && rejections.insert((key, reason)) && !kept.contains(&key) {
                events.extend([((key, Stage::Proposed), None), ((key, Stage::Rejected), Some(reason))]);
            }
        }
    }
    for PoolChange { retired, added, evicted } in episode.pool_changes.values() {
        for (stage, criteria) in [(Stage::Retired, retired), (Stage::Pooled, added), (Stage::Evicted, evicted)] {
            events.extend(criteria.iter().map(|criterion| ((key(criterion), stage), None)));
        }
    }
    events
}

impl Life {
    fn new(task: &str, text: &str, weight: f64) -> Self {
        let (task, text) = (task.to_owned(), text.to_owned());
        Self { task, text, weight, events: Vec::new(), events_left_out: 0, reason: None }
    }

    fn add(&mut self, step: u64, stage: Stage, reason: Option<&String>) {
        if self.events.len() == MOST_EVENTS {
            // What happened in the pool is the last to go.
            let is_minor = |n: &usize| matches!(self.events[*n].1, Stage::Proposed | Stage::Verified | Stage::Rejected);
            self.events.remove((MOST_EVENTS / 4..MOST_EVENTS).find(is_minor).unwrap_or(MOST_EVENTS / 2));
            self.events_left_out += 1;
        }
        self.events.push((step, stage));
        if stage == Stage::Rejected {
            self.reason = reason.cloned();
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

    pub fn add(&mut self, episode: &EpisodeRecord) {
        let events = events(episode);
        events.keys().for_each(|(_, stage)| *self.counts.entry(*stage).or_default() += 1);
        self.tasks.update(&episode.task, IndexMap::new, |lives| {
            let bytes = |lives: &IndexMap<Key<String>, Life>| lives.values().map(Life::bytes).sum();
            let is_full = bytes(lives) > self.bytes;
            for (((text, weight), stage), reason) in events {
                let key = (text.to_owned(), weight);
                if is_full && !lives.contains_key(&key) {
                    self.overflowed = true;
                    continue;
                }
                let life = lives.entry(key).or_insert_with(|| Life::new(&episode.task, text, f64::from_bits(weight)));
                life.add(episode.step, stage, reason);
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
