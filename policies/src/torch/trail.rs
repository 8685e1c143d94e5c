//! The activations of the passes that sampled a step's outputs. While the weights are the same, they are the forward
//! pass that training needs, so it need not be computed again. Only a CPU has a trail.

use std::collections::HashMap;

use tch::Tensor;

use super::{kernels::gather, model::Activations, tree::Digest};

/// The number of a pass, and a row in it.
pub type Place = [usize; 2];

/// What passes have made, with a row for each of their sequences. It holds their own tensors, and copies nothing.
struct Kept<T> {
    passes: Vec<T>,
    places: HashMap<Digest, Place>,
}

impl<T> Default for Kept<T> {
    fn default() -> Self {
        Self { passes: Vec::new(), places: HashMap::new() }
    }
}

impl<T> Kept<T> {
    fn add(&mut self, digests: impl IntoIterator<Item = Digest>, made: T) {
        self.places.extend(digests.into_iter().zip((0..).map(|row| [self.passes.len(), row])));
        self.passes.push(made);
    }

    fn find(&self, digests: impl IntoIterator<Item = Digest>) -> Option<Vec<Place>> {
        digests.into_iter().map(|digest| self.places.get(&digest).copied()).collect()
    }
}

#[derive(Default)]
pub struct Trail {
    /// The most tokens that it takes.
    room: usize,
    has_logits: bool,
    /// How many tokens it has been offered since it was cleared.
    offered: usize,
    /// Each layer's activations, and the last one's output.
    states: Kept<(Vec<Activations>, Tensor)>,
    logits: Kept<Tensor>,
}

impl Trail {
    pub fn new(room: usize, has_logits: bool) -> Self {
        Self { room, has_logits, ..Self::default() }
    }

    /// How many tokens it holds.
    pub fn held(&self) -> usize {
        if self.offered <= self.room { self.offered } else { 0 }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.room, self.has_logits);
    }

    /// Begins a pass, whose activations must then be kept. If they don't fit, it drops all that it has and takes no
    /// more until it is cleared, since outputs are sampled side by side and so none would be whole.
    pub fn offer(&mut self, tokens: usize) -> Option<&mut Self> {
        self.offered += tokens;
        if self.offered > self.room {
            (self.states, self.logits) = Default::default();
            return None;
        }
        Some(self)
    }

    pub fn keep(&mut self, digests: Vec<Digest>, layers: Vec<Activations>, last: &Tensor) {
        self.states.add(digests, (layers, last.shallow_clone()));
    }

    /// Takes a row for each of these sequences, if it has their activations.
    pub fn keep_logits(&mut self, digests: impl Iterator<Item = Digest> + Clone, logits: &Tensor) {
        if self.has_logits && self.find(digests.clone()).is_some() {
            self.logits.add(digests, logits.shallow_clone());
        }
    }

    /// What followed these sequences, if it has them all.
    pub fn logits(&self, digests: impl Iterator<Item = Digest>) -> Option<Tensor> {
        self.logits.find(digests).map(|places| gather(&self.logits.passes, &places))
    }

    /// The places of these sequences' last tokens, if it has them all.
    pub fn find(&self, digests: impl IntoIterator<Item = Digest>) -> Option<Vec<Place>> {
        self.states.find(digests)
    }

    pub fn activations(&self, layer: usize, places: &[Place]) -> Activations {
        std::array::from_fn(|n| gather(self.states.passes.iter().map(|(layers, _)| &layers[layer][n]), places))
    }

    /// The last layer's output.
    pub fn last(&self, places: &[Place]) -> Tensor {
        gather(self.states.passes.iter().map(|(_, last)| last), places)
    }
}
