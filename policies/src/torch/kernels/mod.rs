//! The only code that differs by device: the operations of a layer, forward and backward.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use std::ops::Range;

use serde::Deserialize;
use tch::{Device, Kind, Tensor, kind::Element};

pub use self::{
    cpu::gather,
    gpu::{Paged, PagedShape},
};

/// A tensor of activations has a row for each token. `upstream` is the gradient by an operation's result.
pub trait Kernels {
    /// `x · weightᵀ`
    fn linear(&self, x: &Tensor, weight: &Tensor) -> Tensor;

    /// `x · weightᵀ + bias`
    fn affine(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
        self.linear(x, weight).g_add_(bias)
    }

    /// `sum += leftᵀ · right`, where the factors are in bf16 and `sum` is in single precision.
    fn add_bf16_product(&self, sum: &Tensor, [left, right]: [&Tensor; 2]) {
        _ = sum.shallow_clone().g_add_(&left.tr().mm(right));
    }

    /// RMSNorm of the last dimension.
    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor;

    /// Takes `x` and the weight, and gives the gradients by them.
    fn norm_back(
        &self,
        given: [&Tensor; 2],
        epsilon: f64,
        upstream: &Tensor,
        with_weight: bool,
    ) -> (Tensor, Option<Tensor>);

    /// `heads · cos + (heads with their halves swapped) · signed_sin`
    fn rotate(&self, heads: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor;

    /// The SiLU of each row's first half, times its second.
    fn gate(&self, gate_up: &Tensor) -> Tensor;

    fn gate_back(&self, gate_up: &Tensor, upstream: &Tensor) -> Tensor;

    /// The probabilities, in `kind`, and each row's log-sum and, if asked for, entropy.
    fn softmax(&self, logits: &Tensor, temperature: f64, kind: Kind, with_entropy: bool) -> Softmax;

    fn attention(&self, parts: Vec<Part>, rows: usize, device: Device) -> Box<dyn Attention>;

    /// Whether decoding should keep to the same shapes from one token to the next, so that a GPU can replay it.
    fn replays(&self) -> bool;
}

pub struct Softmax {
    pub probabilities: Tensor,
    /// Columns, in single precision.
    pub log_sums: Tensor,
    pub entropies: Option<Tensor>,
}

impl Softmax {
    /// Of a column of tokens: the one definition that sampler and trainer share.
    pub fn log_probs(&self, logits: &Tensor, temperature: f64, tokens: &Tensor) -> Tensor {
        logits.gather(1, tokens, false).to_kind(Kind::Float) / temperature - &self.log_sums
    }
}

/// Some queries, and keys that they all attend to. A query's attention is over the keys of all the parts it is in.
#[derive(Clone, Debug)]
pub struct Part {
    pub queries: Vec<usize>,
    pub keys: Vec<Range<usize>>,
    /// Whether the last query sees every key, and each query before it one fewer.
    pub is_causal: bool,
}

impl Part {
    pub fn key_rows(&self) -> impl Iterator<Item = usize> + Clone {
        self.keys.iter().cloned().flatten()
    }

    pub fn key_count(&self) -> usize {
        self.keys.iter().map(Range::len).sum()
    }
}

pub fn indices(indices: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    upload(&indices.into_iter().map(|index| index as i64).collect::<Vec<_>>(), device)
}

/// Unlike `to`, it doesn't wait for the device to finish its work. CUDA takes a copy of the values at once.
pub fn upload<T: Element>(values: &[T], device: Device) -> Tensor {
    Tensor::from_slice(values).to_device_(device, T::KIND, true, false)
}

/// Joins consecutive rows.
pub fn spans(rows: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut spans: Vec<Range<usize>> = Vec::new();
    for row in rows {
        match spans.last_mut() {
            Some(last) if last.end == row => last.end += 1,
            _ => spans.push(row..row + 1),
        }
    }
    spans
}

/// For each of `count` rows, where it stands in `listed`.
fn places(listed: impl Iterator<Item = usize>, count: usize) -> Vec<Vec<usize>> {
    let mut places = vec![Vec::new(); count];
    listed.enumerate().for_each(|(place, row)| places[row].push(place));
    places
}

/// One pass's attention, for every layer. Queries, keys and values are each `[rows, heads, head_width]`.
pub trait Attention {
    /// The output, and the logarithm of each row's and head's sum of weights.
    fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2];

    /// The gradients by the queries, keys and values, given what `forward` returned.
    fn back(&self, qkv: [&Tensor; 3], attended: [&Tensor; 2], upstream: &Tensor) -> [Tensor; 3];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KernelChoice {
    #[default]
    Auto,
    /// What a GPU runs, on any device.
    Libtorch,
}

impl KernelChoice {
    /// Whether they are the CPU's own.
    pub fn is_fused(self, device: Device) -> bool {
        (self, device) == (Self::Auto, Device::Cpu)
    }

    pub fn on(self, device: Device) -> &'static dyn Kernels {
        if self.is_fused(device) { &cpu::Fused } else { gpu::on(device) }
    }
}
