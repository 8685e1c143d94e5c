//! The activations of the passes that sampled a step's outputs. While the weights are the same, they are the forward
//! pass that training needs, so it need not be computed again.

use std::{collections::HashMap, ops::Range};

use tch::Tensor;

use super::{
    model::{Activations, Transformer},
    tree::Digest,
};

#[derive(Default)]
pub struct Trail {
    /// The most tokens that it takes.
    room: usize,
    /// The rows of the latest pass.
    latest: Range<usize>,
    rows: HashMap<Digest, usize>,
    /// Each layer's activations, and then the last layer's output. Only the rows ever written take memory.
    tensors: Vec<Tensor>,
    reached: usize,
}

impl Trail {
    const FOR_EACH_LAYER: usize = size_of::<Activations>() / size_of::<Tensor>();

    pub fn with_room(tokens: usize) -> Self {
        Self { room: tokens, ..Self::default() }
    }

    /// How many tokens' memory it holds.
    pub fn held(&self) -> usize {
        self.reached
    }

    /// Keeps its memory for the next step.
    pub fn clear(&mut self) {
        (self.latest, self.rows) = Default::default();
    }

    /// Begins a pass, whose activations must then be kept. If they don't fit, it drops all that it has and takes no
    /// more until it is cleared, since outputs are sampled side by side and so none would be whole.
    pub fn extend(&mut self, digests: &[Digest]) -> Option<&mut Self> {
        self.latest = self.latest.end..self.latest.end + digests.len();
        if self.latest.end > self.room {
            *self = Self { latest: self.latest.clone(), ..Self::with_room(self.room) };
            return None;
        }
        self.rows.extend(digests.iter().copied().zip(self.latest.clone()));
        self.reached = self.reached.max(self.latest.end);
        Some(self)
    }

    /// Takes each layer's activations in turn, and then the last one's output, as if of one more.
    pub fn keep(&mut self, layer: usize, activations: &[Tensor]) {
        for (n, new) in (layer * Self::FOR_EACH_LAYER..).zip(activations) {
            if n == self.tensors.len() {
                let shape = [&[self.room as i64], &new.size()[1..]].concat();
                self.tensors.push(Tensor::empty(shape, (new.kind(), new.device())));
            }
            self.tensors[n].slice(0, self.latest.start as i64, self.latest.end as i64, 1).copy_(new);
        }
    }

    /// The rows of these sequences' last tokens, if it has them all.
    pub fn find(&self, model: &Transformer, digests: &[Digest]) -> Option<Tensor> {
        let rows: Option<Vec<usize>> = digests.iter().map(|digest| self.rows.get(digest).copied()).collect();
        Some(model.indices(rows?))
    }

    pub fn activations(&self, layer: usize, rows: &Tensor) -> Activations {
        std::array::from_fn(|n| self.tensors[layer * Self::FOR_EACH_LAYER + n].index_select(0, rows))
    }

    /// The last layer's output.
    pub fn last(&self, rows: &Tensor) -> Tensor {
        self.tensors[self.tensors.len() - 1].index_select(0, rows)
    }
}
