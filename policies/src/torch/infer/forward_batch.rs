//! The input of one forward pass: the scheduler plans it, and the model runner runs it. No tensors here.

use crate::torch::{kernels::Segment, model::PrefixHash};

/// New tokens, and their attention, whose keys are slots of the KV cache.
#[derive(Default)]
pub struct ForwardBatch {
    pub tokens: Vec<usize>,
    pub positions: Vec<usize>,
    pub slots: Vec<usize>,
    pub hashes: Vec<PrefixHash>,
    pub segments: Vec<Segment>,
}
