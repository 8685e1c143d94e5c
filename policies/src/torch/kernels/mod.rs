//! A layer's operations, forward and backward, for each kind of device: matmul, RMSNorm, RoPE, SwiGLU and attention.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use std::ops::Range;

use tch::{Device, Kind, Tensor, kind::Element};

pub use self::{
    cpu::{Int8Matrix, gather},
    gpu::{PagedAttention, PagedShape},
};
use super::device::Compute;

pub fn select(Compute { device, kernels, .. }: Compute) -> &'static dyn Kernels {
    if kernels.is_fused(device) { &cpu::Fused } else { gpu::on(device) }
}

/// A tensor of activations has a row for each token. `grad_output` is the gradient w.r.t. an operation's result.
pub trait Kernels {
    /// `x · weightᵀ`
    fn linear(&self, x: &Tensor, weight: &Tensor) -> Tensor;

    /// `x · weightᵀ + bias`
    fn linear_with_bias(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
        self.linear(x, weight).g_add_(bias)
    }

    /// `sum += leftᵀ · right`, where the factors are in bf16 and `sum` is in single precision.
    fn addmm_bf16(&self, sum: &Tensor, [left, right]: [&Tensor; 2]) {
        _ = sum.shallow_clone().g_add_(&left.tr().mm(right));
    }

    /// RMSNorm of the last dimension.
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor;

    /// Takes `x` and the weight, and gives the gradients w.r.t. them.
    fn rms_norm_backward(
        &self,
        inputs: [&Tensor; 2],
        epsilon: f64,
        grad_output: &Tensor,
        with_weight: bool,
    ) -> (Tensor, Option<Tensor>);

    /// RoPE: `heads · cos + (heads with their halves swapped) · signed_sin`
    fn rope(&self, heads: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor;

    /// SwiGLU: the SiLU of each row's first half, times its second.
    fn swiglu(&self, gate_up: &Tensor) -> Tensor;

    fn swiglu_backward(&self, gate_up: &Tensor, grad_output: &Tensor) -> Tensor;

    /// The probabilities, in `kind`, and each row's log-sum-exp (LSE) and, if asked for, entropy.
    fn softmax(&self, logits: &Tensor, temperature: f64, kind: Kind, with_entropy: bool) -> Softmax;

    fn attention(&self, segments: Vec<Segment>, rows: usize, device: Device) -> Box<dyn Attention>;

    /// Whether decoding should keep to the same shapes from one token to the next, as a CUDA graph needs.
    fn supports_cuda_graphs(&self) -> bool;
}

pub struct Softmax {
    pub probabilities: Tensor,
    /// Columns, in single precision.
    pub lse: Tensor,
    pub entropies: Option<Tensor>,
}

impl Softmax {
    /// Of a column of tokens: the one definition that sampler and trainer share.
    pub fn log_probs(&self, logits: &Tensor, temperature: f64, tokens: &Tensor) -> Tensor {
        logits.gather(1, tokens, false).to_kind(Kind::Float) / temperature - &self.lse
    }
}

/// Some queries, and keys that they all attend to. As in cascade attention, a query attends to the keys of all the
/// segments that it is in, so a shared prefix is one segment for all that follow it.
#[derive(Clone, Debug)]
pub struct Segment {
    pub queries: Vec<usize>,
    pub keys: Vec<Range<usize>>,
    /// Whether the last query sees every key, and each query before it one fewer.
    pub is_causal: bool,
    /// That of its first key in its sequence. Only a sliding window needs it, to cut the segment.
    pub first_position: usize,
}

impl Segment {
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

/// One pass's attention, for every layer. Queries, keys and values are each `[rows, heads, head_dim]`.
pub trait Attention {
    /// The output, and the log-sum-exp (LSE) of each row's and head's scores.
    fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2];

    /// The gradients w.r.t. the queries, keys and values, given what `forward` returned.
    fn backward(&self, qkv: [&Tensor; 3], attn_output: [&Tensor; 2], grad_output: &Tensor) -> [Tensor; 3];
}
