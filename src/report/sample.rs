//! Keeps a bounded part of a stream.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

/// Evenly spaced items, with the first and the last. The spacing doubles whenever they weigh more than `most`.
pub struct Spaced<T> {
    kept: Vec<(T, usize)>,
    last: Option<(T, usize)>,
    seen: usize,
    pub every: usize,
    most: usize,
}

impl<T> Spaced<T> {
    pub fn new(most: usize) -> Self {
        Self { kept: Vec::new(), last: None, seen: 0, every: 1, most }
    }

    pub fn push(&mut self, item: T, weight: usize) {
        self.last = Some((item, weight));
        if self.seen.is_multiple_of(self.every) {
            if self.kept.len() > 1 && self.weight() > self.most {
                self.kept = self.kept.drain(..).step_by(2).collect();
                self.every *= 2;
            }
            self.kept.extend(self.last.take_if(|_| self.seen.is_multiple_of(self.every)));
        }
        self.seen += 1;
    }

    pub fn weight(&self) -> usize {
        self.kept.iter().chain(&self.last).map(|(_, weight)| weight).sum()
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        self.kept.into_iter().chain(self.last).map(|(item, _)| item)
    }
}

/// What is known of some of the tasks. Those whose ids hash lowest stay, so a task that stays was there from its first
/// visit, and every run of the same tasks shows the same ones.
pub struct ByTask<T> {
    tasks: BTreeMap<u64, (T, usize)>,
    highest: u64,
    weight: usize,
    most: usize,
}

impl<T> ByTask<T> {
    pub fn new(most: usize) -> Self {
        Self { tasks: BTreeMap::new(), highest: u64::MAX, weight: 0, most }
    }

    /// `change` returns what the task's entry now weighs.
    pub fn update(&mut self, task: &str, new: impl FnOnce() -> T, change: impl FnOnce(&mut T) -> usize) {
        let hash = xxh3_64(task.as_bytes());
        if hash > self.highest {
            return;
        }
        let (entry, weight) = self.tasks.entry(hash).or_insert_with(|| (new(), 0));
        self.weight -= *weight;
        *weight = change(entry);
        self.weight += *weight;
        while self.weight > self.most && self.tasks.len() > 1 {
            let (hash, (_, weight)) = self.tasks.pop_last().expect("there are several");
            self.weight -= weight;
            self.highest = hash - 1;
        }
    }

    pub fn has_every_task(&self) -> bool {
        self.highest == u64::MAX
    }

    pub fn into_entries(self) -> impl Iterator<Item = T> {
        self.tasks.into_values().map(|(entry, _)| entry)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn spaced_items_are_even_and_bounded_and_hold_both_ends(count in 1..400usize, most in 2..40usize) {
            let mut spaced = Spaced::new(most);
            (0..count).for_each(|n| spaced.push(n, 1));
            let mut expected: Vec<_> = (0..count).step_by(spaced.every).chain([count - 1]).collect();
            expected.dedup();
            prop_assert!(expected.len() <= most + 1 && expected.len() >= count.min(most / 2));
            prop_assert_eq!(spaced.into_items().collect::<Vec<_>>(), expected);
        }

        #[test]
        fn a_task_that_stays_has_all_its_visits(visits in vec(0..30u8, 1..200), most in 1..250usize) {
            let mut sample = ByTask::new(most);
            for &task in &visits {
                sample.update(&task.to_string(), Vec::new, |seen| {
                    seen.push(task);
                    seen.len()
                });
            }
            let has_every_task = sample.has_every_task();
            let kept: Vec<_> = sample.into_entries().collect();
            prop_assert!(kept.len() == 1 || (1..=most).contains(&kept.concat().len()));
            prop_assert_eq!(has_every_task, kept.concat().len() == visits.len());
            for seen in kept {
                prop_assert_eq!(seen.len(), visits.iter().filter(|&&task| task == seen[0]).count());
            }
        }
    }
}
