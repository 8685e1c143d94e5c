//! The input of one forward pass: the scheduler plans it, and the model runner runs it. No tensors here.

use std::collections::HashMap;

use crate::torch::{
    kernels::{Segment, spans},
    model::PrefixHash,
};

/// New tokens, and their attention, whose keys are slots of the KV cache.
#[derive(Default)]
pub struct ForwardBatch {
    pub tokens: Vec<usize>,
    pub positions: Vec<usize>,
    pub slots: Vec<usize>,
    pub hashes: Vec<PrefixHash>,
    pub segments: Vec<Segment>,
}

/// The rows of a pass whose output is wanted, and how many layers the others go through.
pub struct Wanted {
    pub rows: Vec<usize>,
    pub depth: usize,
}

impl ForwardBatch {
    /// The attention of these rows alone, which are its queries 0, 1 and so on.
    pub fn segments_of(&self, rows: &[usize]) -> Vec<Segment> {
        let places: HashMap<usize, usize> = rows.iter().copied().zip(0..).collect();
        let mut segments = Vec::new();
        for segment in &self.segments {
            let kept = segment.queries.iter().enumerate().filter_map(|(n, row)| Some((n, *places.get(row)?)));
            let part =
                |queries, keys| Segment { queries, keys, is_causal: false, first_position: segment.first_position };
            if segment.is_causal {
                let before = segment.key_count() - segment.queries.len();
                segments
                    .extend(kept.map(|(n, place)| part(vec![place], spans(segment.key_rows().take(before + n + 1)))));
            } else {
                segments.push(part(kept.map(|(_, place)| place).collect(), segment.keys.clone()));
            }
        }
        segments.retain(|segment| !segment.queries.is_empty());
        segments
    }
}
