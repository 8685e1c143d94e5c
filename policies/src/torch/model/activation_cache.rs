//! The activation cache: the activations of the passes that sampled a step's outputs. While the weights are the same,
//! they are the forward pass that training needs, so it need not be computed again. Only a CPU has one.

use std::collections::HashMap;

use tch::Tensor;

use super::{Activations, PrefixHash};
use crate::torch::kernels::gather;

/// The number of a pass, and a row in it.
pub type CachedRow = [usize; 2];

/// What passes have made, with a row for each of their sequences. It holds their own tensors, and copies nothing.
struct Kept<T> {
    passes: Vec<T>,
    places: HashMap<PrefixHash, CachedRow>,
}

impl<T> Default for Kept<T> {
    fn default() -> Self {
        Self { passes: Vec::new(), places: HashMap::new() }
    }
}

impl<T> Kept<T> {
    fn add(&mut self, hashes: impl IntoIterator<Item = PrefixHash>, made: T) {
        self.places.extend(hashes.into_iter().zip((0..).map(|row| [self.passes.len(), row])));
        self.passes.push(made);
    }

    fn find(&self, hashes: impl IntoIterator<Item = PrefixHash>) -> Option<Vec<CachedRow>> {
        hashes.into_iter().map(|hash| self.places.get(&hash).copied()).collect()
    }
}

#[derive(Default)]
pub struct ActivationCache {
    /// The most tokens that it takes.
    capacity: usize,
    has_logits: bool,
    /// How many tokens it has been offered since it was cleared.
    offered: usize,
    /// Each layer's activations, and the last one's output.
    states: Kept<(Vec<Activations>, Tensor)>,
    logits: Kept<Tensor>,
}

impl ActivationCache {
    pub fn new(capacity: usize, has_logits: bool) -> Self {
        Self { capacity, has_logits, ..Self::default() }
    }

    /// How many tokens it holds.
    pub fn held(&self) -> usize {
        if self.offered <= self.capacity { self.offered } else { 0 }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.capacity, self.has_logits);
    }

    /// Begins a pass, whose activations must then be kept. If they don't fit, it drops all that it has and takes no
    /// more until it is cleared, since outputs are sampled side by side and so none would be whole.
    pub fn offer(&mut self, tokens: usize) -> Option<&mut Self> {
        self.offered += tokens;
        if self.offered > self.capacity {
            (self.states, self.logits) = Default::default();
            return None;
        }
        Some(self)
    }

    pub fn keep(&mut self, hashes: Vec<PrefixHash>, layers: Vec<Activations>, last: &Tensor) {
        self.states.add(hashes, (layers, last.shallow_clone()));
    }

    /// Takes a row for each of these sequences, if it has their activations.
    pub fn keep_logits(&mut self, hashes: impl Iterator<Item = PrefixHash> + Clone, logits: &Tensor) {
        if self.has_logits && self.find(hashes.clone()).is_some() {
            self.logits.add(hashes, logits.shallow_clone());
        }
    }

    /// What followed these sequences, if it has them all.
    pub fn logits(&self, hashes: impl Iterator<Item = PrefixHash>) -> Option<Tensor> {
        self.logits.find(hashes).map(|places| gather(&self.logits.passes, &places))
    }

    /// The places of these sequences' last tokens, if it has them all.
    pub fn find(&self, hashes: impl IntoIterator<Item = PrefixHash>) -> Option<Vec<CachedRow>> {
        self.states.find(hashes)
    }

    pub fn activations(&self, layer: usize, places: &[CachedRow]) -> Activations {
        let rows = |field: fn(&Activations) -> &Tensor| {
            gather(self.states.passes.iter().map(|(layers, _)| field(&layers[layer])), places)
        };
        Activations {
            input: rows(|saved| &saved.input),
            qkv: rows(|saved| &saved.qkv),
            attn_output: rows(|saved| &saved.attn_output),
            lse: rows(|saved| &saved.lse),
            residual: rows(|saved| &saved.residual),
            gate_up: rows(|saved| &saved.gate_up),
        }
    }

    /// The last layer's output.
    pub fn last(&self, places: &[CachedRow]) -> Tensor {
        gather(self.states.passes.iter().map(|(_, last)| last), places)
    }
}
