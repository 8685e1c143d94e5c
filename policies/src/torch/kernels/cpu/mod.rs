//! The kernels of a CPU. Large matmuls are libtorch's. Each of the others does in one pass over its rows what takes
//! libtorch several, or a call for each sequence.

mod arithmetic;
mod attention;
mod bf16_pairs;
mod decode_attention;
mod int8;
mod linear;
mod matrix;
mod threads;

use std::ops::Add;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

pub use self::int8::Int8Matrix;
use self::{
    arithmetic::{dot, exp, fold, larger, update},
    matrix::{Matrix, for_rows, map_rows},
};
use super::{Attention, Kernels, Segment, Softmax};

pub struct Fused;

/// The width and the type of an output that is like `tensor`.
fn like(tensor: &Tensor) -> (usize, Kind) {
    (Matrix::of(tensor).width, tensor.kind())
}

impl Kernels for Fused {
    fn linear(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        if x.size()[0] > linear::max_rows(x.kind()) { x.mm(&weight.tr()) } else { linear::linear(x, weight) }
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor {
        let [normed] = map_rows([x, weight], [like(x)], |[x, weight], [out]| rms_norm(x, weight, epsilon as f32, out));
        if x.dim() == 2 { normed } else { normed.view_as(x) }
    }

    fn rms_norm_backward(
        &self,
        [x, weight]: [&Tensor; 2],
        epsilon: f64,
        grad_output: &Tensor,
        with_weight: bool,
    ) -> (Tensor, Option<Tensor>) {
        let inputs = [x, weight, grad_output];
        let outputs = [like(x), (weight.numel(), Kind::Float)];
        let [grad_x, grad_weight] =
            map_rows(inputs, outputs, |inputs, outputs| rms_norm_backward(inputs, epsilon as f32, outputs));
        (grad_x.view_as(x), with_weight.then(|| grad_weight.sum_dim_intlist(0, false, None).to_kind(weight.kind())))
    }

    fn rope(&self, heads: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
        let [rotated] = map_rows([heads, cos, signed_sin], [like(heads)], rope);
        rotated.view_as(heads)
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let [gated] = map_rows([gate_up], [(like(gate_up).0 / 2, gate_up.kind())], swiglu);
        gated
    }

    fn swiglu_backward(&self, gate_up: &Tensor, grad_output: &Tensor) -> Tensor {
        let [gradient] = map_rows([gate_up, grad_output], [like(gate_up)], swiglu_backward);
        gradient
    }

    fn softmax(&self, logits: &Tensor, temperature: f64, kind: Kind, with_entropy: bool) -> Softmax {
        let outputs = [(like(logits).0, kind), (1, Kind::Float), (with_entropy.into(), Kind::Float)];
        let [probabilities, lse, entropies] =
            map_rows([logits], outputs, |[logits], outputs| softmax(logits, temperature.recip() as f32, outputs));
        Softmax { probabilities, lse, entropies: with_entropy.then_some(entropies) }
    }

    fn attention(&self, segments: Vec<Segment>, rows: usize, _: Device) -> Box<dyn Attention> {
        Box::new(attention::TiledAttention::new(segments, rows))
    }

    fn supports_cuda_graphs(&self) -> bool {
        false
    }
}

/// Copies rows from tensors that are alike but for their lengths. A place is a tensor's number and a row in it.
pub fn gather<'a>(sources: impl IntoIterator<Item = &'a Tensor>, places: &[[usize; 2]]) -> Tensor {
    const AHEAD: usize = 2;
    let sources: Vec<&Tensor> = sources.into_iter().collect();
    let matrices: Vec<Matrix> = sources.iter().map(|source| Matrix::of(source)).collect();
    let mut shape = sources[0].size();
    shape[0] = places.len() as i64;
    let gathered = Tensor::empty(shape, (sources[0].kind(), Device::Cpu));
    let to = Matrix::of(&gathered);
    for_rows(places.len(), to.width, |row, _| {
        if let Some(&[source, later]) = places.get(row + AHEAD) {
            matrices[source].prefetch(later, 0, to.width.min(2048));
        }
        // SAFETY: each row of this new tensor belongs to one task.
        unsafe { to.copy_row(row, &matrices[places[row][0]], places[row][1]) };
    });
    gathered
}

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + epsilon).sqrt().recip()
}

/// A row may be several heads, each as wide as the weight.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(weight.len()).zip(out.chunks_mut(weight.len())) {
        let scale = inverse_rms(x, epsilon);
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = x * scale * weight;
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn rms_norm_backward(inputs: [&[f32]; 3], epsilon: f32, outputs: [&mut [f32]; 2]) {
    let ([x, weight, grad_output], [grad_x, grad_weight]) = (inputs, outputs);
    let width = weight.len();
    grad_weight.fill(0.0);
    for ((x, grad_output), grad_x) in x.chunks(width).zip(grad_output.chunks(width)).zip(grad_x.chunks_mut(width)) {
        let scale = inverse_rms(x, epsilon);
        for n in 0..width {
            grad_weight[n] += grad_output[n] * x[n] * scale;
            grad_x[n] = grad_output[n] * weight[n];
        }
        let along_x = dot(grad_x, x) * scale * scale / width as f32;
        for (grad_x, x) in grad_x.iter_mut().zip(x) {
            *grad_x = (*grad_x - x * along_x) * scale;
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn rope(inputs: [&[f32]; 3], outputs: [&mut [f32]; 1]) {
    let ([heads, cos, signed_sin], [out]) = (inputs, outputs);
    let half = cos.len() / 2;
    for (head, out) in heads.chunks(2 * half).zip(out.chunks_mut(2 * half)) {
        for (own, other) in [(0, half), (half, 0)] {
            let terms = [&head[own..], &head[other..], &cos[own..], &signed_sin[own..]];
            update(&mut out[own..own + half], terms, |_, [x, swapped, cos, sin]| x * cos + swapped * sin);
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn swiglu(inputs: [&[f32]; 1], outputs: [&mut [f32]; 1]) {
    let ([gate_up], [out]) = (inputs, outputs);
    let (gates, ups) = gate_up.split_at(out.len());
    for ((out, gate), up) in out.iter_mut().zip(gates).zip(ups) {
        *out = gate * up / (1.0 + exp(-gate));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn swiglu_backward(inputs: [&[f32]; 2], outputs: [&mut [f32]; 1]) {
    let ([gate_up, grad_output], [out]) = (inputs, outputs);
    let ((gates, ups), (grad_gates, grad_ups)) =
        (gate_up.split_at(grad_output.len()), out.split_at_mut(grad_output.len()));
    for (((gate, up), grad_output), (grad_gate, grad_up)) in
        gates.iter().zip(ups).zip(grad_output).zip(grad_gates.iter_mut().zip(grad_ups))
    {
        let sigmoid = 1.0 / (1.0 + exp(-gate));
        *grad_gate = grad_output * up * sigmoid * (1.0 + gate * (1.0 - sigmoid));
        *grad_up = grad_output * gate * sigmoid;
    }
}

/// Makes the probabilities, their LSE and, unless its slice is empty, their entropy.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn softmax(logits: &[f32], scale: f32, outputs: [&mut [f32]; 3]) {
    let [probabilities, row_lse, entropy] = outputs;
    let largest = fold([logits; 2], f32::MIN, |most, logit, _| larger(most, logit), larger);
    for (weight, logit) in probabilities.iter_mut().zip(logits) {
        *weight = exp((logit - largest) * scale);
    }
    let both = [&*probabilities, logits];
    let sum = fold(both, 0.0, |sum, weight, _| sum + weight, f32::add);
    row_lse[0] = largest * scale + sum.ln();
    if let [entropy] = entropy {
        // A masked logit is -∞, and its weight 0.
        let weighted = fold(both, 0.0, |sum, weight, logit| sum + weight * larger(f32::MIN, logit - largest), f32::add);
        *entropy = sum.ln() - scale * weighted / sum;
    }
    let share = sum.recip();
    for weight in probabilities {
        *weight *= share;
    }
}
