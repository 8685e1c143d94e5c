//! The length and variety of a step's answers, which no one episode can tell.

use indexmap::IndexMap;

use super::outcome::Outcome;
use crate::types::{Metrics, Sample, Shingles};

/// Enough for a steady mean, however large the batch.
const MOST_PAIRS: usize = 64;

pub(super) fn measure(outcomes: &[Outcome]) -> Metrics {
    let mut by_node: IndexMap<&str, Vec<&Sample>> = IndexMap::new();
    for answer in outcomes.iter().flat_map(|outcome| &outcome.record.answers) {
        by_node.entry(&answer.node).or_default().push(&answer.sample);
    }
    let mut metrics = Metrics::default();
    for (node, answers) in by_node {
        let counted = answers.iter().filter(|answer| answer.length > 0);
        metrics.mean(format!("{node}/answer_tokens"), counted.map(|answer| answer.length as f64));
        // Half a step apart, so they are to different tasks: answers to one task may rightly come to agree.
        let (first, second) = answers.split_at(answers.len() / 2);
        let pairs = first.iter().zip(second).step_by(first.len().div_ceil(MOST_PAIRS).max(1));
        let unlike = pairs.map(|(a, b)| 1.0 - Shingles::of(&a.text).similarity(&Shingles::of(&b.text)));
        metrics.mean(format!("{node}/variety"), unlike);
    }
    metrics
}
