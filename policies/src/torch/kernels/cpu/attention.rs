//! Tiled attention over segments, which reads keys where they lie. A task is one segment and one KV head. It takes its
//! queries a block at a time, as the columns of the scores, so that a softmax runs down whole vectors. In the forward
//! pass, a segment with one query is left to `decode_attention`.

use std::cmp::Reverse;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::{
    arithmetic::{LANES, Lhs, dot, exp, larger, matmul, transpose, update},
    decode_attention,
    matrix::{Matrix, cut, make_rows},
    threads,
};
use crate::torch::kernels::{Attention, Segment, places, spans};

const QUERY_BLOCK: usize = 48;
const KEY_BLOCK: usize = 96;
/// A segment is shared out among threads in at most this many pieces, of at least this many queries.
const MAX_SPLITS: usize = 8;
const MIN_SPLIT_QUERIES: usize = 256;
/// One that has a single query is shared out by its keys, this many to a piece.
const DECODE_SPLIT_KEYS: usize = 256;

pub struct TiledAttention {
    /// Each with the first of its rows among all the segments' queries, and among all their keys.
    segments: Vec<(Segment, [usize; 2])>,
    totals: [usize; 2],
    query_places: Vec<Vec<usize>>,
}

fn split(segment: Segment) -> Vec<Segment> {
    let count = segment.queries.len();
    if count == 1 {
        let piece =
            |keys: &[usize]| Segment { queries: segment.queries.clone(), keys: spans(keys.iter().copied()), ..segment };
        return segment.key_rows().collect::<Vec<_>>().chunks(DECODE_SPLIT_KEYS).map(piece).collect();
    }
    let size = count.div_ceil((count / MIN_SPLIT_QUERIES).clamp(1, MAX_SPLITS));
    let piece = |(n, queries): (usize, &[usize])| {
        let later = count - n * size - queries.len();
        let keys = match segment.is_causal {
            true => spans(segment.key_rows().take(segment.key_count() - later)),
            false => segment.keys.clone(),
        };
        Segment { queries: queries.into(), keys, is_causal: segment.is_causal }
    };
    segment.queries.chunks(size).enumerate().map(piece).collect()
}

impl TiledAttention {
    pub fn new(segments: Vec<Segment>, rows: usize) -> Self {
        let mut segments: Vec<Segment> = segments.into_iter().flat_map(split).collect();
        // The largest first, so that the threads finish together, and those with a single query last.
        segments.sort_by_cached_key(|segment| {
            Reverse((segment.queries.len() > 1, segment.queries.len() * segment.key_count()))
        });
        let query_places = places(segments.iter().flat_map(|segment| segment.queries.iter().copied()), rows);
        let mut totals = [0; 2];
        let place = |segment: Segment| {
            let next = [totals[0] + segment.queries.len(), totals[1] + segment.key_count()];
            (segment, std::mem::replace(&mut totals, next))
        };
        Self { segments: segments.into_iter().map(place).collect(), totals, query_places }
    }

    /// Task `n` is segment `n / kv_heads`, and head `n % kv_heads`.
    fn task<'a>(&'a self, n: usize, qkv: [Matrix<'a>; 3], head_dim: usize) -> Task<'a> {
        let (kv_heads, queries_per_kv) = (qkv[1].width / head_dim, qkv[0].width / qkv[1].width);
        let ((segment, first), kv_head) = (&self.segments[n / kv_heads], n % kv_heads);
        let (padded, keys) = (head_dim.next_multiple_of(LANES), segment.key_count());
        Task { segment, first: *first, qkv, kv_head, queries_per_kv, head_dim, padded, keys }
    }
}

/// The number of heads, and `head_dim`.
fn heads_of(all: &Tensor) -> [usize; 2] {
    let size = all.size();
    [size[1] as usize, size[2] as usize]
}

fn empty(rows: usize, like: &Tensor) -> Tensor {
    Tensor::empty([rows as i64, Matrix::of(like).width as i64], (Kind::Float, Device::Cpu))
}

impl Attention for TiledAttention {
    fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let heads = qkv[0].size()[1];
        let lse = Tensor::empty([self.totals[0] as i64, heads], (Kind::Float, Device::Cpu));
        let results = [&empty(self.totals[0], qkv[0]), &lse];
        let results = results.map(Matrix::of);
        let (given, [kv_heads, head_dim]) = (qkv.map(Matrix::of), heads_of(qkv[1]));
        let is_tiled = |(segment, _): &(Segment, _)| segment.queries.len() > 1 || !head_dim.is_multiple_of(LANES);
        let (several, decoding) = self.segments.split_at(self.segments.partition_point(is_tiled));
        let tiled = several.len() * kv_heads;
        threads::for_each(tiled + decoding.len(), |n, [scratch, _]| match n.checked_sub(tiled).map(|n| &decoding[n]) {
            None => self.task(n, given, head_dim).forward(results, scratch),
            Some((segment, [row, _])) => {
                // SAFETY: this segment's row is its alone.
                let made = results.each_ref().map(|all| unsafe { all.row_mut(*row) });
                decode_attention::attend(segment, given, made, scratch);
            }
        });
        let shapes = [(results[0].width, qkv[0].kind()), (heads as usize, Kind::Float)];
        let [output, lse] = make_rows(self.query_places.len(), shapes, |row, _, made| {
            merge(results, &self.query_places[row], made);
        });
        [output.view_as(qkv[0]), lse]
    }

    fn backward(&self, qkv: [&Tensor; 3], [output, lse]: [&Tensor; 2], grad_output: &Tensor) -> [Tensor; 3] {
        let partials: [Tensor; 3] = std::array::from_fn(|n| empty(self.totals[n.min(1)], qkv[n]));
        let (given, partials) = ([output, lse, grad_output].map(Matrix::of), partials.each_ref().map(Matrix::of));
        let (inputs, [kv_heads, head_dim]) = (qkv.map(Matrix::of), heads_of(qkv[1]));
        threads::for_each(self.segments.len() * kv_heads, |n, [scratch, _]| {
            self.task(n, inputs, head_dim).backward(given, partials, scratch);
        });
        let key_places =
            places(self.segments.iter().flat_map(|(segment, _)| segment.key_rows()), qkv[1].size()[0] as usize);
        std::array::from_fn(|n| {
            let (places, width) = (if n == 0 { &self.query_places } else { &key_places }, partials[n].width);
            let partials = partials[n].as_slice().expect("made so");
            let [sums] = make_rows(places.len(), [(width, qkv[n].kind())], |row, _, [sum]| {
                sum.fill(0.0);
                places[row].iter().for_each(|place| add(sum, 1.0, &partials[place * width..][..width]));
            });
            sums.view_as(qkv[n])
        })
    }
}

/// Weighs a query's results from its segments by their shares of the whole softmax.
fn merge(results: [Matrix; 2], places: &[usize], [output, lse]: [&mut [f32]; 2]) {
    let [outputs, partial_lse] = results.map(|all| all.as_slice().expect("made so"));
    let (heads, head_dim) = (lse.len(), output.len() / lse.len());
    output.fill(0.0);
    for (head, output) in output.chunks_mut(head_dim).enumerate() {
        let own = places.iter().map(|place| place * heads + head);
        let largest = own.clone().map(|n| partial_lse[n]).fold(f32::MIN, larger);
        let sum: f32 = own.clone().map(|n| (partial_lse[n] - largest).exp()).sum();
        own.for_each(|n| add(output, (partial_lse[n] - largest).exp() / sum, &outputs[n * head_dim..][..head_dim]));
        lse[head] = largest + sum.ln();
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn add(sum: &mut [f32], weight: f32, values: &[f32]) {
    update(sum, [values], |sum, [value]| weight.mul_add(value, sum));
}

/// Its queries are the pairs of a token and a head. Rows in its buffers are `padded` wide.
struct Task<'a> {
    segment: &'a Segment,
    first: [usize; 2],
    qkv: [Matrix<'a>; 3],
    kv_head: usize,
    queries_per_kv: usize,
    head_dim: usize,
    padded: usize,
    keys: usize,
}

type Block = std::ops::Range<usize>;

impl Task<'_> {
    fn blocks(&self) -> impl Iterator<Item = Block> {
        let count = self.segment.queries.len() * self.queries_per_kv;
        (0..count).step_by(QUERY_BLOCK).map(move |start| start..count.min(start + QUERY_BLOCK))
    }

    /// A query's token, among the segment's, and its head.
    fn locate(&self, query: usize) -> (usize, usize) {
        (query / self.queries_per_kv, self.kv_head * self.queries_per_kv + query % self.queries_per_kv)
    }

    /// How many keys a query sees.
    fn seen(&self, query: usize) -> usize {
        self.keys
            - if self.segment.is_causal { self.segment.queries.len() - 1 - query / self.queries_per_kv } else { 0 }
    }

    fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }

    /// Reads the keys and the values. Their rows are scattered, so each is asked for well before it is read.
    fn read_keys(&self, keys: &mut [f32], values: &mut [f32]) {
        const AHEAD: usize = 8;
        let (column, mut later) = (self.kv_head * self.head_dim, self.segment.key_rows());
        let mut ask =
            || later.next().map(|row| self.qkv[1..].iter().for_each(|all| all.prefetch(row, column, self.head_dim)));
        (0..AHEAD).for_each(|_| _ = ask());
        if self.padded > self.head_dim {
            keys.fill(0.0);
            values.fill(0.0);
        }
        for (row, start) in self.segment.key_rows().zip((0..).step_by(self.padded)) {
            ask();
            self.qkv[1].read(row, column, &mut keys[start..][..self.head_dim]);
            self.qkv[2].read(row, column, &mut values[start..][..self.head_dim]);
        }
    }

    /// Reads a block's heads as `rows`, and as `columns` times `scale`. Returns the latter, padded to whole lanes.
    fn read_block<'b>(
        &self,
        from: Matrix,
        block: &Block,
        scale: f32,
        rows: &mut [f32],
        columns: &'b mut [f32],
    ) -> &'b [f32] {
        let lanes = block.len().next_multiple_of(LANES);
        let columns = &mut columns[..self.padded * lanes];
        for (query, row) in block.clone().zip(rows.chunks_mut(self.padded)) {
            let (token, head) = self.locate(query);
            from.read(self.segment.queries[token], head * self.head_dim, &mut row[..self.head_dim]);
            row[self.head_dim..].fill(0.0);
        }
        columns.fill(0.0);
        transpose(&rows[..block.len() * self.padded], self.padded, columns);
        let columns = &mut columns[..self.head_dim * lanes];
        columns.iter_mut().for_each(|value| *value *= scale);
        columns
    }

    /// Fills `scores` with a row for each key from `first` on.
    fn score(&self, scores: &mut [f32], keys: &[f32], first: usize, block: &Block, queries: &[f32]) {
        let lanes = queries.len() / self.head_dim;
        let end = first + scores.len() / lanes;
        matmul::<false>(
            scores,
            Lhs::by_rows(&keys[first * self.padded..end * self.padded], self.padded),
            queries,
            lanes,
        );
        for (n, query) in block.clone().enumerate() {
            (self.seen(query).max(first)..end).for_each(|key| scores[(key - first) * lanes + n] = f32::NEG_INFINITY);
        }
    }

    fn forward(&self, [outputs, lse]: [Matrix; 2], scratch: &mut Vec<f32>) {
        let (all, few) = (self.keys * self.padded, QUERY_BLOCK * self.padded);
        let [keys, values, scores, rows, columns] = cut(scratch, [all, all, self.keys * QUERY_BLOCK, few, few]);
        self.read_keys(keys, values);
        for block in self.blocks() {
            let queries = self.read_block(self.qkv[0], &block, self.scale(), rows, columns);
            let lanes = queries.len() / self.head_dim;
            let scores = &mut scores[..self.seen(block.end - 1) * lanes];
            self.score(scores, keys, 0, &block, queries);
            let [largest, sums] = exponentiate(scores, lanes);
            rows[..block.len() * self.padded].fill(0.0);
            for (weights, values) in scores.chunks(KEY_BLOCK * lanes).zip(values.chunks(KEY_BLOCK * self.padded)) {
                let values = &values[..weights.len() / lanes * self.padded];
                matmul::<true>(rows, Lhs::by_columns(weights, lanes, block.len()), values, self.padded);
            }
            for (n, (query, row)) in block.zip(rows.chunks_mut(self.padded)).enumerate() {
                let ((token, head), share) = (self.locate(query), sums[n].recip());
                row.iter_mut().for_each(|value| *value *= share);
                // SAFETY: this segment's rows, and in them this task's heads, are its alone.
                unsafe {
                    outputs.write(self.first[0] + token, head * self.head_dim, &row[..self.head_dim]);
                    lse.write(self.first[0] + token, head, &[largest[n] + sums[n].ln()]);
                }
            }
        }
    }

    fn backward(&self, [outputs, lse, grad_output]: [Matrix; 3], partials: [Matrix; 3], scratch: &mut Vec<f32>) {
        let (head_dim, padded) = (self.head_dim, self.padded);
        let (all, few, tile) = (self.keys * padded, QUERY_BLOCK * padded, KEY_BLOCK * QUERY_BLOCK);
        let [
            keys,
            values,
            grad_keys,
            grad_values,
            weights,
            grad_scores,
            grad_queries,
            q_rows,
            q_columns,
            do_rows,
            do_columns,
        ] = cut(scratch, [all, all, all, all, tile, tile, few, few, few, few, few]);
        self.read_keys(keys, values);
        grad_keys.fill(0.0);
        grad_values.fill(0.0);
        for block in self.blocks() {
            let q_columns = self.read_block(self.qkv[0], &block, self.scale(), q_rows, q_columns);
            let do_columns = self.read_block(grad_output, &block, 1.0, do_rows, do_columns);
            let (lanes, seen) = (q_columns.len() / head_dim, self.seen(block.end - 1));
            // Each query's LSE, and the mean under its weights of the gradient w.r.t. them.
            let mut offsets = [[0.0; QUERY_BLOCK]; 2];
            for (n, query) in block.clone().enumerate() {
                let (token, head) = self.locate(query);
                lse.read(self.segment.queries[token], head, &mut offsets[0][n..=n]);
                outputs.read(self.segment.queries[token], head * head_dim, &mut grad_queries[..head_dim]);
                offsets[1][n] = inner(&grad_queries[..head_dim], &do_rows[n * padded..][..head_dim]);
            }
            grad_queries.fill(0.0);
            let (q_rows, do_rows) = (&q_rows[..block.len() * padded], &do_rows[..block.len() * padded]);
            for first in (0..seen).step_by(KEY_BLOCK) {
                let count = KEY_BLOCK.min(seen - first);
                let own = first * padded..(first + count) * padded;
                let (weights, grad_scores) = (&mut weights[..count * lanes], &mut grad_scores[..count * lanes]);
                self.score(weights, keys, first, &block, q_columns);
                matmul::<false>(grad_scores, Lhs::by_rows(&values[own.clone()], padded), do_columns, lanes);
                softmax_backward(weights, grad_scores, lanes, &offsets, self.scale());
                matmul::<true>(&mut grad_values[own.clone()], Lhs::by_rows(weights, lanes), do_rows, padded);
                matmul::<true>(&mut grad_keys[own.clone()], Lhs::by_rows(grad_scores, lanes), q_rows, padded);
                matmul::<true>(grad_queries, Lhs::by_columns(grad_scores, lanes, block.len()), &keys[own], padded);
            }
            for (query, row) in block.zip(grad_queries.chunks(padded)) {
                let (token, head) = self.locate(query);
                // SAFETY: this segment's rows, and in them this task's heads, are its alone.
                unsafe { partials[0].write(self.first[0] + token, head * head_dim, &row[..head_dim]) };
            }
        }
        for (to, from) in partials[1..].iter().zip([grad_keys, grad_values]) {
            for (key, row) in from.chunks(padded).enumerate() {
                // SAFETY: this segment's rows, and in them this task's KV head, are its alone.
                unsafe { to.write(self.first[1] + key, self.kv_head * head_dim, &row[..head_dim]) };
            }
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn inner(a: &[f32], b: &[f32]) -> f32 {
    dot(a, b)
}

/// Turns scores into weights that are not yet normalised. Returns each column's largest score and its sum of weights.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn exponentiate(scores: &mut [f32], lanes: usize) -> [[f32; QUERY_BLOCK]; 2] {
    let (scores, groups, mut found) = (scores.as_chunks_mut::<LANES>().0, lanes / LANES, [[0.0; QUERY_BLOCK]; 2]);
    for group in 0..groups {
        let (mut largest, mut sums) = ([f32::MIN; LANES], [0.0; LANES]);
        for row in scores.chunks_exact(groups) {
            for lane in 0..LANES {
                largest[lane] = larger(largest[lane], row[group][lane]);
            }
        }
        for row in scores.chunks_exact_mut(groups) {
            for lane in 0..LANES {
                row[group][lane] = exp(row[group][lane] - largest[lane]);
                sums[lane] += row[group][lane];
            }
        }
        found[0][group * LANES..][..LANES].copy_from_slice(&largest);
        found[1][group * LANES..][..LANES].copy_from_slice(&sums);
    }
    found
}

/// Turns scores into weights, and the gradient w.r.t. the weights into that w.r.t. the unscaled scores.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn softmax_backward(
    scores: &mut [f32],
    gradient: &mut [f32],
    lanes: usize,
    offsets: &[[f32; QUERY_BLOCK]; 2],
    scale: f32,
) {
    let [lse, means] = offsets.each_ref().map(|all| all.as_chunks::<LANES>().0);
    for (scores, gradient) in scores.chunks_exact_mut(lanes).zip(gradient.chunks_exact_mut(lanes)) {
        let (scores, gradient) = (scores.as_chunks_mut::<LANES>().0, gradient.as_chunks_mut::<LANES>().0);
        for ((scores, gradient), (lse, means)) in scores.iter_mut().zip(gradient).zip(lse.iter().zip(means)) {
            for lane in 0..LANES {
                scores[lane] = exp(scores[lane] - lse[lane]);
                gradient[lane] = scores[lane] * (gradient[lane] - means[lane]) * scale;
            }
        }
    }
}
