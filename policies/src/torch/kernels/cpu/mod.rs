//! The kernels of a CPU. Large products are libtorch's. Each of the others does in one pass over its rows what takes
//! libtorch several, or a call for each sequence.

mod arithmetic;
mod attention;
mod linear;
mod lone_query;
mod matrix;
mod pairs;
mod threads;

use std::ops::Add;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use self::{
    arithmetic::{dot, exp, fold, larger, update},
    matrix::{Matrix, for_rows, map_rows},
};
use super::{Attention, Kernels, Part, Softmax};

pub struct Fused;

/// The width and the type of an output that is like `tensor`.
fn like(tensor: &Tensor) -> (usize, Kind) {
    (Matrix::of(tensor).width, tensor.kind())
}

impl Kernels for Fused {
    fn linear(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        if x.size()[0] > linear::most_rows(x.kind()) { x.mm(&weight.tr()) } else { linear::linear(x, weight) }
    }

    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor {
        let [normed] = map_rows([x, weight], [like(x)], |[x, weight], [out]| norm(x, weight, epsilon as f32, out));
        if x.dim() == 2 { normed } else { normed.view_as(x) }
    }

    fn norm_back(
        &self,
        [x, weight]: [&Tensor; 2],
        epsilon: f64,
        upstream: &Tensor,
        with_weight: bool,
    ) -> (Tensor, Option<Tensor>) {
        let inputs = [x, weight, upstream];
        let outputs = [like(x), (weight.numel(), Kind::Float)];
        let [by_x, by_weight] = map_rows(inputs, outputs, |given, made| norm_back(given, epsilon as f32, made));
        (by_x.view_as(x), with_weight.then(|| by_weight.sum_dim_intlist(0, false, None).to_kind(weight.kind())))
    }

    fn rotate(&self, heads: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
        let [rotated] = map_rows([heads, cos, signed_sin], [like(heads)], rotate);
        rotated.view_as(heads)
    }

    fn gate(&self, gate_up: &Tensor) -> Tensor {
        let [gated] = map_rows([gate_up], [(like(gate_up).0 / 2, gate_up.kind())], gate);
        gated
    }

    fn gate_back(&self, gate_up: &Tensor, upstream: &Tensor) -> Tensor {
        let [gradient] = map_rows([gate_up, upstream], [like(gate_up)], gate_back);
        gradient
    }

    fn softmax(&self, logits: &Tensor, temperature: f64, kind: Kind, with_entropy: bool) -> Softmax {
        let outputs = [(like(logits).0, kind), (1, Kind::Float), (with_entropy.into(), Kind::Float)];
        let [probabilities, log_sums, entropies] =
            map_rows([logits], outputs, |[logits], made| softmax(logits, temperature.recip() as f32, made));
        Softmax { probabilities, log_sums, entropies: with_entropy.then_some(entropies) }
    }

    fn attention(&self, parts: Vec<Part>, rows: usize, _: Device) -> Box<dyn Attention> {
        Box::new(attention::Tiled::new(parts, rows))
    }

    fn replays(&self) -> bool {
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
fn norm(x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(weight.len()).zip(out.chunks_mut(weight.len())) {
        let scale = inverse_rms(x, epsilon);
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = x * scale * weight;
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn norm_back(given: [&[f32]; 3], epsilon: f32, made: [&mut [f32]; 2]) {
    let ([x, weight, upstream], [by_x, by_weight]) = (given, made);
    let width = weight.len();
    by_weight.fill(0.0);
    for ((x, upstream), by_x) in x.chunks(width).zip(upstream.chunks(width)).zip(by_x.chunks_mut(width)) {
        let scale = inverse_rms(x, epsilon);
        for n in 0..width {
            by_weight[n] += upstream[n] * x[n] * scale;
            by_x[n] = upstream[n] * weight[n];
        }
        let along_x = dot(by_x, x) * scale * scale / width as f32;
        for (by_x, x) in by_x.iter_mut().zip(x) {
            *by_x = (*by_x - x * along_x) * scale;
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn rotate(given: [&[f32]; 3], made: [&mut [f32]; 1]) {
    let ([heads, cos, signed_sin], [out]) = (given, made);
    let half = cos.len() / 2;
    for (head, out) in heads.chunks(2 * half).zip(out.chunks_mut(2 * half)) {
        for (own, other) in [(0, half), (half, 0)] {
            let inputs = [&head[own..], &head[other..], &cos[own..], &signed_sin[own..]];
            update(&mut out[own..own + half], inputs, |_, [x, swapped, cos, sin]| x * cos + swapped * sin);
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn gate(given: [&[f32]; 1], made: [&mut [f32]; 1]) {
    let ([gate_up], [out]) = (given, made);
    let (gates, ups) = gate_up.split_at(out.len());
    for ((out, gate), up) in out.iter_mut().zip(gates).zip(ups) {
        *out = gate * up / (1.0 + exp(-gate));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn gate_back(given: [&[f32]; 2], made: [&mut [f32]; 1]) {
    let ([gate_up, upstream], [out]) = (given, made);
    let ((gates, ups), (by_gates, by_ups)) = (gate_up.split_at(upstream.len()), out.split_at_mut(upstream.len()));
    for (((gate, up), upstream), (by_gate, by_up)) in
        gates.iter().zip(ups).zip(upstream).zip(by_gates.iter_mut().zip(by_ups))
    {
        let sigmoid = 1.0 / (1.0 + exp(-gate));
        *by_gate = upstream * up * sigmoid * (1.0 + gate * (1.0 - sigmoid));
        *by_up = upstream * gate * sigmoid;
    }
}

/// Makes the probabilities, their log-sum and, unless there is no room for it, their entropy.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn softmax(logits: &[f32], scale: f32, made: [&mut [f32]; 3]) {
    let [probabilities, log_sum, entropy] = made;
    let largest = fold([logits; 2], f32::MIN, |most, logit, _| larger(most, logit), larger);
    for (weight, logit) in probabilities.iter_mut().zip(logits) {
        *weight = exp((logit - largest) * scale);
    }
    let both = [&*probabilities, logits];
    let sum = fold(both, 0.0, |sum, weight, _| sum + weight, f32::add);
    log_sum[0] = largest * scale + sum.ln();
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
