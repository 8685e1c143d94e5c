//! A sample's token ids, over one model call or several.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// All that a learner needs to train on a sample exactly as it was drawn.
#[derive(Clone, Debug)]
pub struct Tokens {
    /// The prompt to train on, which a role may swap for another than the one sampled with.
    pub prompt: Arc<[u32]>,
    /// The sampled ids of all its calls, one after another. Only these have a loss.
    pub output: Vec<u32>,
    /// Taken at `temperature` and under `grammar`, before top-k and top-p.
    pub log_probs: Vec<f32>,
    pub temperature: f64,
    /// It begins again with each call.
    pub grammar: Option<Arc<str>>,
    /// The prompts of the calls after the first.
    pub later: Vec<LaterPrompt>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaterPrompt {
    /// Where this call's sampled ids begin in `output`.
    pub start: usize,
    /// Whether `ids` follow all that came before. If not, the chat template rewrote the history, and they are the whole prompt.
    pub extends: bool,
    pub ids: Vec<u32>,
}

/// Calls that each extend the last, as one sequence.
#[derive(Debug, Default, PartialEq)]
pub struct Row {
    pub ids: Vec<u32>,
    /// The places of those that were sampled. The last id is one.
    pub sampled: Vec<usize>,
}

impl Default for Tokens {
    fn default() -> Self {
        Self::given([].into(), Vec::new())
    }
}

impl Tokens {
    /// An output that was not sampled, or whose sampling doesn't matter.
    pub fn given(prompt: Arc<[u32]>, output: Vec<u32>) -> Self {
        Self { prompt, log_probs: vec![0.0; output.len()], output, temperature: 1.0, grammar: None, later: Vec::new() }
    }

    /// Joins single calls that were drawn with the same settings.
    pub fn of_calls(calls: &[Arc<Self>]) -> Self {
        let mut all = calls.first().map_or_else(Self::default, |first| Self::clone(first));
        for [before, call] in calls.array_windows() {
            let added = call.prompt.strip_prefix(&*before.prompt).and_then(|rest| rest.strip_prefix(&*before.output));
            let ids = added.unwrap_or(&call.prompt).into();
            all.later.push(LaterPrompt { start: all.output.len(), extends: added.is_some(), ids });
            all.output.extend(&call.output);
            all.log_probs.extend(&call.log_probs);
        }
        all
    }

    /// Whether a call begins at this place in `output`.
    pub fn begins_call(&self, place: usize) -> bool {
        place == 0 || self.later.binary_search_by_key(&place, |later| later.start).is_ok()
    }

    /// The sequences to compute. Their sampled ids, in order, are `output`.
    pub fn rows(&self) -> Vec<Row> {
        let first = (0, false, &self.prompt[..]);
        let calls =
            [first].into_iter().chain(self.later.iter().map(|later| (later.start, later.extends, &later.ids[..])));
        let ends = self.later.iter().map(|later| later.start).chain([self.output.len()]);
        let mut rows: Vec<Row> = Vec::new();
        for ((start, extends, prompt), end) in calls.zip(ends) {
            let mut row = rows.pop_if(|_| extends).unwrap_or_default();
            row.ids.extend(prompt);
            row.sampled.extend((row.ids.len()..).take(end - start));
            row.ids.extend(&self.output[start..end]);
            rows.push(row);
        }
        rows.retain(|row| !row.sampled.is_empty());
        rows
    }

    /// Its tokens beyond the first prompt.
    pub fn added(&self) -> usize {
        self.output.len() + self.later.iter().map(|later| later.ids.len()).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_sampled_id_comes_after_just_what_it_was_sampled_after(
            turns in vec((any::<bool>(), vec(0..3u32, 1..4), vec(0..3u32, 1..4)), 1..6),
        ) {
            let (mut history, mut calls, mut expected) = (Vec::new(), Vec::new(), Vec::new());
            for (is_kept, heard, said) in &turns {
                history = [if *is_kept { &history[..] } else { &[] }, heard].concat();
                calls.push(Arc::new(Tokens::given(history[..].into(), said.clone())));
                for &id in said {
                    history.push(id);
                    expected.push(history.clone());
                }
            }
            let rows = Tokens::of_calls(&calls).rows();
            let found = rows.iter().flat_map(|row| row.sampled.iter().map(|&place| row.ids[..=place].to_vec()));
            prop_assert_eq!(found.collect::<Vec<_>>(), expected);
            prop_assert!(rows.len() <= 1 + turns[1..].iter().filter(|(is_kept, ..)| !is_kept).count());
        }
    }
}
