//! Pools of criteria and banks of tasks: the only memory that lasts between visits.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::types::{Criterion, Metrics, Question, Shingles};

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool(pub Vec<Criterion>);

/// Pools by store, then by what their scope makes of a task.
pub type Stores = IndexMap<String, IndexMap<String, Pool>>;

/// What a node asks for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolEdit {
    pub retire: Vec<Criterion>,
    pub add: Vec<Criterion>,
}

/// What came of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolChange {
    pub retired: Vec<Criterion>,
    pub added: Vec<Criterion>,
    pub evicted: Vec<Criterion>,
}

impl Pool {
    /// Retires, then adds what is not there yet, then evicts the oldest past `capacity`. With `similarity`, a criterion
    /// is also there if one of its sign is at least that similar.
    pub fn apply(&mut self, edit: &PoolEdit, capacity: usize, similarity: Option<f64>) -> PoolChange {
        let retired = self.0.extract_if(.., |held| edit.retire.iter().any(|old| old.duplicates(held))).collect();
        let mut added = Vec::new();
        for new in &edit.add {
            let least = similarity.map(|least| (least, Shingles::of(&new.text)));
            let is_near = |held: &Criterion| {
                (held.weight < 0.0, &held.check) == (new.weight < 0.0, &new.check)
                    && least.as_ref().is_some_and(|(least, new)| new.similarity(&Shingles::of(&held.text)) >= *least)
            };
            if !self.0.iter().any(|held| held.duplicates(new) || is_near(held)) {
                self.0.push(new.clone());
                added.push(new.clone());
            }
        }
        let evicted = self.0.drain(..self.0.len().saturating_sub(capacity)).collect();
        PoolChange { retired, added, evicted }
    }
}

/// Tasks, oldest first. Episodes share it until a commit changes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bank(Arc<VecDeque<Arc<Banked>>>);

#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
struct Banked {
    task: Question,
    #[serde(skip)]
    shingles: OnceLock<Shingles>,
}

impl Bank {
    pub fn tasks(&self) -> impl ExactSizeIterator<Item = &Question> {
        self.0.iter().map(|held| &held.task)
    }

    /// Returns whether the task was new: not there yet, nor, with `similarity`, one at least that similar.
    pub fn add(&mut self, task: Question, capacity: usize, similarity: Option<f64>) -> bool {
        let new = Banked { task, shingles: OnceLock::new() };
        let is_near =
            |held: &Banked| similarity.is_some_and(|least| held.shingles().similarity(new.shingles()) >= least);
        if self.0.iter().any(|held| held.task.question == new.task.question || is_near(held)) {
            return false;
        }
        let all = Arc::make_mut(&mut self.0);
        all.push_back(new.into());
        all.drain(..all.len().saturating_sub(capacity));
        true
    }
}

impl Banked {
    fn shingles(&self) -> &Shingles {
        self.shingles.get_or_init(|| Shingles::of(&self.task.question))
    }
}

/// What a pool has been through, for the metrics. A criterion is known by a hash, to keep it small.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct History {
    /// The visits that could have changed the pool, and the step of the last.
    visits: u32,
    step: u64,
    /// What the pool holds, each with the visit that added it.
    held: Vec<(u32, u32)>,
    /// The latest first.
    retired: VecDeque<u32>,
}

impl History {
    const RETIRED_REMEMBERED: usize = 64;

    /// Notes a change, and returns its metrics.
    pub fn note(&mut self, change: &PoolChange, step: u64) -> Metrics {
        self.visits += u32::from(std::mem::replace(&mut self.step, step) != step);
        let mut lifetimes: Vec<u32> = change.retired.iter().filter_map(|old| self.release(old)).collect();
        change.retired.iter().for_each(|old| self.retired.push_front(key(old)));
        let mut returned = 0.0;
        for new in change.added.iter().map(key) {
            self.held.push((new, self.visits));
            if let Some(place) = self.retired.iter().position(|&old| old == new) {
                self.retired.remove(place);
                returned += 1.0;
            }
        }
        self.retired.truncate(Self::RETIRED_REMEMBERED);
        lifetimes.extend(change.evicted.iter().filter_map(|old| self.release(old)));

        let mut metrics = Metrics::default();
        metrics.total("retired", change.retired.len() as f64);
        metrics.total("added", change.added.len() as f64);
        metrics.total("evicted", change.evicted.len() as f64);
        metrics.total("returned", returned);
        metrics.mean("lifetime", lifetimes);
        metrics
    }

    /// Returns for how many visits the criterion was held.
    fn release(&mut self, criterion: &Criterion) -> Option<u32> {
        let key = key(criterion);
        let place = self.held.iter().position(|&(held, _)| held == key)?;
        Some(self.visits - self.held.remove(place).1)
    }
}

fn key(criterion: &Criterion) -> u32 {
    let parts = criterion.check.iter().chain([&criterion.text]);
    parts.fold(0, |hash, part| xxh3_64_with_seed(part.as_bytes(), hash)) as u32
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_history_counts_lifetimes_in_visits_and_returns_only_after_retirement() {
        let (mut pool, mut history) = (Pool::default(), History::default());
        let mut visit = |step, retire: &str, add: &str| {
            let criteria = |names: &str| names.chars().map(|name| Criterion::new(name, 1.0)).collect();
            let metrics =
                history.note(&pool.apply(&PoolEdit { retire: criteria(retire), add: criteria(add) }, 2, None), step);
            (metrics.get("lifetime"), metrics.get("returned").unwrap())
        };
        assert_eq!(visit(3, "", "ab"), (None, 0.0));
        assert_eq!(visit(10, "a", "c"), (Some(1.0), 0.0));
        assert_eq!(visit(11, "", ""), (None, 0.0));
        // `a` comes back, and evicts `b`, which then comes back without having been retired.
        assert_eq!(visit(30, "", "a"), (Some(3.0), 1.0));
        assert_eq!(visit(31, "", "b"), (Some(3.0), 0.0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_bank_keeps_the_newest_tasks_that_were_unlike_all_that_it_held(
            questions in vec("[a-c]( [a-c]){0,4}", 1..30), capacity in 1..8usize, least in 0.2..1.0f64,
        ) {
            let (mut bank, mut expected) = (Bank::default(), Vec::<String>::new());
            for question in questions {
                let (snapshot, before) = (bank.clone(), expected.clone());
                let is_new = expected.iter().all(|held| Shingles::of(&question).similarity(&Shingles::of(held)) < least);
                expected.extend(is_new.then(|| question.clone()));
                expected.drain(..expected.len().saturating_sub(capacity));
                prop_assert_eq!(bank.add(Question { question, ground_truth: None }, capacity, Some(least)), is_new);
                for (bank, expected) in [(&bank, &expected), (&snapshot, &before)] {
                    prop_assert!(bank.tasks().map(|task| &task.question).eq(expected));
                }
            }
        }

        #[test]
        fn a_pool_stays_bounded_and_distinct_and_accounts_for_every_change(
            edits in vec((vec(0..12u8, 0..4), vec(0..12u8, 0..8)), 1..10),
            capacity in 1..8usize,
        ) {
            let criteria = |ids: &[u8]| ids.iter().map(|id| Criterion::new(id.to_string(), 1.0)).collect();
            let mut pool = Pool::default();
            for (retire, add) in edits {
                let mut expected = pool.0.clone();
                let change = pool.apply(&PoolEdit { retire: criteria(&retire), add: criteria(&add) }, capacity, None);
                expected.retain(|held| !change.retired.contains(held));
                expected.extend(change.added);
                prop_assert_eq!([change.evicted, pool.0.clone()].concat(), expected);
                prop_assert!(pool.0.len() <= capacity);
                prop_assert!(pool.0.iter().enumerate().all(|(n, held)| !pool.0[..n].contains(held)));
            }
        }
    }
}
