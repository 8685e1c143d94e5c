//! The activations of the passes that sampled a step's outputs. While the weights are the same, they are the forward
//! pass that training needs, so it need not be computed again.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
};

use tch::Tensor;

use super::{
    model::{Activations, Transformer},
    tree::Digest,
};

#[derive(Default)]
pub struct Trail {
    /// The most tokens that it takes.
    room: usize,
    has_logits: bool,
    /// The rows of the latest pass.
    latest: Range<usize>,
    rows: HashMap<Digest, usize>,
    /// Each layer's activations, and then the last layer's output. Only the rows ever written take memory.
    tensors: Vec<Tensor>,
    /// In the same rows, but only where a token was drawn from them.
    logits: Option<Tensor>,
    logit_rows: HashMap<Digest, usize>,
    reached: usize,
}

impl Trail {
    const FOR_EACH_LAYER: usize = size_of::<Activations>() / size_of::<Tensor>();

    pub fn new(room: usize, has_logits: bool) -> Self {
        Self { room, has_logits, ..Self::default() }
    }

    /// How many tokens' memory it holds.
    pub fn held(&self) -> usize {
        self.reached
    }

    /// Keeps its memory for the next step.
    pub fn clear(&mut self) {
        (self.latest, self.rows, self.logit_rows) = Default::default();
    }

    /// Begins a pass, whose activations must then be kept. If they don't fit, it drops all that it has and takes no
    /// more until it is cleared, since outputs are sampled side by side and so none would be whole.
    pub fn extend(&mut self, digests: &[Digest]) -> Option<&mut Self> {
        self.latest = self.latest.end..self.latest.end + digests.len();
        if self.latest.end > self.room {
            *self = Self { latest: self.latest.clone(), ..Self::new(self.room, self.has_logits) };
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
                self.tensors.push(with_room_like(self.room, new));
            }
            self.tensors[n].slice(0, self.latest.start as i64, self.latest.end as i64, 1).copy_(new);
        }
    }

    /// Takes a row for each of these sequences, and keeps those of the sequences that it has.
    pub fn keep_logits(&mut self, digests: impl Iterator<Item = Digest>, logits: &Tensor) {
        for (n, digest) in (0..).zip(digests) {
            let Some(&row) = self.rows.get(&digest).filter(|_| self.has_logits) else { continue };
            if let Entry::Vacant(entry) = self.logit_rows.entry(digest) {
                let all = self.logits.get_or_insert_with(|| with_room_like(self.room, logits));
                all.get(*entry.insert(row) as i64).copy_(&logits.get(n));
            }
        }
    }

    /// What followed these sequences, if it has them all.
    pub fn logits(&self, model: &Transformer, digests: impl Iterator<Item = Digest>) -> Option<Tensor> {
        let rows: Option<Vec<usize>> = digests.map(|digest| self.logit_rows.get(&digest).copied()).collect();
        Some(self.logits.as_ref()?.index_select(0, &model.indices(rows?)))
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

fn with_room_like(rows: usize, like: &Tensor) -> Tensor {
    Tensor::empty([&[rows as i64], &like.size()[1..]].concat(), (like.kind(), like.device()))
}
