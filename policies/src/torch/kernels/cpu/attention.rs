//! Attention in parts, which reads keys where they lie. A task is one part and one head of keys. It takes its queries
//! a block at a time, as the columns of the scores, so that a softmax runs down whole vectors. Going forward,
//! a part with one token is left to `lone_query`.

use std::cmp::Reverse;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::{
    arithmetic::{LANES, Left, dot, exp, larger, product, transpose, update},
    lone_query,
    matrix::{Matrix, cut, make_rows},
    threads,
};
use crate::torch::kernels::{Attention, Part, places, spans};

const QUERY_BLOCK: usize = 48;
const KEY_BLOCK: usize = 96;
/// A part is shared out among threads in at most this many pieces, of at least this many queries.
const MOST_PIECES: usize = 8;
const LEAST_QUERIES: usize = 256;
/// One that has a single query is shared out by its keys, this many to a piece.
const LONE_KEYS: usize = 256;

pub struct Tiled {
    /// Each with the first of its rows among all the parts' queries, and among all their keys.
    parts: Vec<(Part, [usize; 2])>,
    totals: [usize; 2],
    query_places: Vec<Vec<usize>>,
}

fn pieces(part: Part) -> Vec<Part> {
    let count = part.queries.len();
    if count == 1 {
        let piece = |keys: &[usize]| Part { queries: part.queries.clone(), keys: spans(keys.iter().copied()), ..part };
        return part.key_rows().collect::<Vec<_>>().chunks(LONE_KEYS).map(piece).collect();
    }
    let size = count.div_ceil((count / LEAST_QUERIES).clamp(1, MOST_PIECES));
    let piece = |(n, queries): (usize, &[usize])| {
        let later = count - n * size - queries.len();
        let keys = match part.is_causal {
            true => spans(part.key_rows().take(part.key_count() - later)),
            false => part.keys.clone(),
        };
        Part { queries: queries.into(), keys, is_causal: part.is_causal }
    };
    part.queries.chunks(size).enumerate().map(piece).collect()
}

impl Tiled {
    pub fn new(parts: Vec<Part>, rows: usize) -> Self {
        let mut parts: Vec<Part> = parts.into_iter().flat_map(pieces).collect();
        // The largest first, so that the threads finish together, and those with a lone query last.
        parts.sort_by_cached_key(|part| Reverse((part.queries.len() > 1, part.queries.len() * part.key_count())));
        let query_places = places(parts.iter().flat_map(|part| part.queries.iter().copied()), rows);
        let mut totals = [0; 2];
        let place = |part: Part| {
            let next = [totals[0] + part.queries.len(), totals[1] + part.key_count()];
            (part, std::mem::replace(&mut totals, next))
        };
        Self { parts: parts.into_iter().map(place).collect(), totals, query_places }
    }

    /// Task `n` is part `n / kv_heads`, and head `n % kv_heads`.
    fn task<'a>(&'a self, n: usize, qkv: [Matrix<'a>; 3], width: usize) -> Task<'a> {
        let (kv_heads, sharing) = (qkv[1].width / width, qkv[0].width / qkv[1].width);
        let ((part, first), kv_head) = (&self.parts[n / kv_heads], n % kv_heads);
        let (padded, keys) = (width.next_multiple_of(LANES), part.key_count());
        Task { part, first: *first, qkv, kv_head, sharing, width, padded, keys }
    }
}

/// How many there are, and how wide.
fn heads_of(all: &Tensor) -> [usize; 2] {
    let size = all.size();
    [size[1] as usize, size[2] as usize]
}

fn empty(rows: usize, like: &Tensor) -> Tensor {
    Tensor::empty([rows as i64, Matrix::of(like).width as i64], (Kind::Float, Device::Cpu))
}

impl Attention for Tiled {
    fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let heads = qkv[0].size()[1];
        let log_sums = Tensor::empty([self.totals[0] as i64, heads], (Kind::Float, Device::Cpu));
        let results = [&empty(self.totals[0], qkv[0]), &log_sums];
        let results = results.map(Matrix::of);
        let (given, [kv_heads, width]) = (qkv.map(Matrix::of), heads_of(qkv[1]));
        let is_tiled = |(part, _): &(Part, _)| part.queries.len() > 1 || !width.is_multiple_of(LANES);
        let (several, lone) = self.parts.split_at(self.parts.partition_point(is_tiled));
        let tiled = several.len() * kv_heads;
        threads::for_each(tiled + lone.len(), |n, [scratch, _]| match n.checked_sub(tiled).map(|n| &lone[n]) {
            None => self.task(n, given, width).forward(results, scratch),
            Some((part, [row, _])) => {
                // SAFETY: this part's row is its alone.
                let made = results.each_ref().map(|all| unsafe { all.row_mut(*row) });
                lone_query::attend(part, given, made, scratch);
            }
        });
        let shapes = [(results[0].width, qkv[0].kind()), (heads as usize, Kind::Float)];
        let [output, log_sums] = make_rows(self.query_places.len(), shapes, |row, _, made| {
            merge(results, &self.query_places[row], made);
        });
        [output.view_as(qkv[0]), log_sums]
    }

    fn back(&self, qkv: [&Tensor; 3], [output, log_sums]: [&Tensor; 2], upstream: &Tensor) -> [Tensor; 3] {
        let shares: [Tensor; 3] = std::array::from_fn(|n| empty(self.totals[n.min(1)], qkv[n]));
        let (given, shares) = ([output, log_sums, upstream].map(Matrix::of), shares.each_ref().map(Matrix::of));
        let (inputs, [kv_heads, width]) = (qkv.map(Matrix::of), heads_of(qkv[1]));
        threads::for_each(self.parts.len() * kv_heads, |n, [scratch, _]| {
            self.task(n, inputs, width).back(given, shares, scratch);
        });
        let key_places = places(self.parts.iter().flat_map(|(part, _)| part.key_rows()), qkv[1].size()[0] as usize);
        std::array::from_fn(|n| {
            let (places, width) = (if n == 0 { &self.query_places } else { &key_places }, shares[n].width);
            let shares = shares[n].as_slice().expect("made so");
            let [sums] = make_rows(places.len(), [(width, qkv[n].kind())], |row, _, [sum]| {
                sum.fill(0.0);
                places[row].iter().for_each(|place| add(sum, 1.0, &shares[place * width..][..width]));
            });
            sums.view_as(qkv[n])
        })
    }
}

/// Weighs a query's results from its parts by their shares of the whole softmax.
fn merge(results: [Matrix; 2], places: &[usize], [output, log_sums]: [&mut [f32]; 2]) {
    let [outputs, parts] = results.map(|all| all.as_slice().expect("made so"));
    let (heads, width) = (log_sums.len(), output.len() / log_sums.len());
    output.fill(0.0);
    for (head, output) in output.chunks_mut(width).enumerate() {
        let own = places.iter().map(|place| place * heads + head);
        let largest = own.clone().map(|n| parts[n]).fold(f32::MIN, larger);
        let sum: f32 = own.clone().map(|n| (parts[n] - largest).exp()).sum();
        own.for_each(|n| add(output, (parts[n] - largest).exp() / sum, &outputs[n * width..][..width]));
        log_sums[head] = largest + sum.ln();
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn add(sum: &mut [f32], weight: f32, values: &[f32]) {
    update(sum, [values], |sum, [value]| weight.mul_add(value, sum));
}

/// Its queries are the pairs of a token and a head. Rows in its buffers are `padded` wide.
struct Task<'a> {
    part: &'a Part,
    first: [usize; 2],
    qkv: [Matrix<'a>; 3],
    kv_head: usize,
    sharing: usize,
    width: usize,
    padded: usize,
    keys: usize,
}

type Block = std::ops::Range<usize>;

impl Task<'_> {
    fn blocks(&self) -> impl Iterator<Item = Block> {
        let count = self.part.queries.len() * self.sharing;
        (0..count).step_by(QUERY_BLOCK).map(move |start| start..count.min(start + QUERY_BLOCK))
    }

    /// A query's token, among the part's, and its head.
    fn locate(&self, query: usize) -> (usize, usize) {
        (query / self.sharing, self.kv_head * self.sharing + query % self.sharing)
    }

    /// How many keys a query sees.
    fn seen(&self, query: usize) -> usize {
        self.keys - if self.part.is_causal { self.part.queries.len() - 1 - query / self.sharing } else { 0 }
    }

    fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    /// Reads the keys and the values. Their rows are scattered, so each is asked for well before it is read.
    fn read_keys(&self, keys: &mut [f32], values: &mut [f32]) {
        const AHEAD: usize = 8;
        let (column, mut later) = (self.kv_head * self.width, self.part.key_rows());
        let mut ask =
            || later.next().map(|row| self.qkv[1..].iter().for_each(|all| all.prefetch(row, column, self.width)));
        (0..AHEAD).for_each(|_| _ = ask());
        if self.padded > self.width {
            keys.fill(0.0);
            values.fill(0.0);
        }
        for (row, start) in self.part.key_rows().zip((0..).step_by(self.padded)) {
            ask();
            self.qkv[1].read(row, column, &mut keys[start..][..self.width]);
            self.qkv[2].read(row, column, &mut values[start..][..self.width]);
        }
    }

    /// Reads a block's heads as `rows`, and as `columns` times `scale`. Returns the latter, filled out to whole lanes.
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
            from.read(self.part.queries[token], head * self.width, &mut row[..self.width]);
            row[self.width..].fill(0.0);
        }
        columns.fill(0.0);
        transpose(&rows[..block.len() * self.padded], self.padded, columns);
        let columns = &mut columns[..self.width * lanes];
        columns.iter_mut().for_each(|value| *value *= scale);
        columns
    }

    /// Fills `scores` with a row for each key from `first` on.
    fn score(&self, scores: &mut [f32], keys: &[f32], first: usize, block: &Block, queries: &[f32]) {
        let lanes = queries.len() / self.width;
        let end = first + scores.len() / lanes;
        product::<false>(
            scores,
            Left::by_rows(&keys[first * self.padded..end * self.padded], self.padded),
            queries,
            lanes,
        );
        for (n, query) in block.clone().enumerate() {
            (self.seen(query).max(first)..end).for_each(|key| scores[(key - first) * lanes + n] = f32::NEG_INFINITY);
        }
    }

    fn forward(&self, [outputs, log_sums]: [Matrix; 2], scratch: &mut Vec<f32>) {
        let (all, few) = (self.keys * self.padded, QUERY_BLOCK * self.padded);
        let [keys, values, scores, rows, columns] = cut(scratch, [all, all, self.keys * QUERY_BLOCK, few, few]);
        self.read_keys(keys, values);
        for block in self.blocks() {
            let queries = self.read_block(self.qkv[0], &block, self.scale(), rows, columns);
            let lanes = queries.len() / self.width;
            let scores = &mut scores[..self.seen(block.end - 1) * lanes];
            self.score(scores, keys, 0, &block, queries);
            let [largest, sums] = exponentiate(scores, lanes);
            rows[..block.len() * self.padded].fill(0.0);
            for (weights, values) in scores.chunks(KEY_BLOCK * lanes).zip(values.chunks(KEY_BLOCK * self.padded)) {
                let values = &values[..weights.len() / lanes * self.padded];
                product::<true>(rows, Left::by_columns(weights, lanes, block.len()), values, self.padded);
            }
            for (n, (query, row)) in block.zip(rows.chunks_mut(self.padded)).enumerate() {
                let ((token, head), share) = (self.locate(query), sums[n].recip());
                row.iter_mut().for_each(|value| *value *= share);
                // SAFETY: this part's rows, and in them this task's heads, are its alone.
                unsafe {
                    outputs.write(self.first[0] + token, head * self.width, &row[..self.width]);
                    log_sums.write(self.first[0] + token, head, &[largest[n] + sums[n].ln()]);
                }
            }
        }
    }

    fn back(&self, [outputs, log_sums, upstream]: [Matrix; 3], shares: [Matrix; 3], scratch: &mut Vec<f32>) {
        let (width, padded) = (self.width, self.padded);
        let (all, few, tile) = (self.keys * padded, QUERY_BLOCK * padded, KEY_BLOCK * QUERY_BLOCK);
        let [keys, values, by_keys, by_values, weights, by_scores, by_queries, q_rows, q_columns, u_rows, u_columns] =
            cut(scratch, [all, all, all, all, tile, tile, few, few, few, few, few]);
        self.read_keys(keys, values);
        by_keys.fill(0.0);
        by_values.fill(0.0);
        for block in self.blocks() {
            let q_columns = self.read_block(self.qkv[0], &block, self.scale(), q_rows, q_columns);
            let u_columns = self.read_block(upstream, &block, 1.0, u_rows, u_columns);
            let (lanes, seen) = (q_columns.len() / width, self.seen(block.end - 1));
            // Each query's log-sum, and the mean under its weights of the gradient by them.
            let mut offsets = [[0.0; QUERY_BLOCK]; 2];
            for (n, query) in block.clone().enumerate() {
                let (token, head) = self.locate(query);
                log_sums.read(self.part.queries[token], head, &mut offsets[0][n..=n]);
                outputs.read(self.part.queries[token], head * width, &mut by_queries[..width]);
                offsets[1][n] = inner(&by_queries[..width], &u_rows[n * padded..][..width]);
            }
            by_queries.fill(0.0);
            let (q_rows, u_rows) = (&q_rows[..block.len() * padded], &u_rows[..block.len() * padded]);
            for first in (0..seen).step_by(KEY_BLOCK) {
                let count = KEY_BLOCK.min(seen - first);
                let own = first * padded..(first + count) * padded;
                let (weights, by_scores) = (&mut weights[..count * lanes], &mut by_scores[..count * lanes]);
                self.score(weights, keys, first, &block, q_columns);
                product::<false>(by_scores, Left::by_rows(&values[own.clone()], padded), u_columns, lanes);
                softmax_back(weights, by_scores, lanes, &offsets, self.scale());
                product::<true>(&mut by_values[own.clone()], Left::by_rows(weights, lanes), u_rows, padded);
                product::<true>(&mut by_keys[own.clone()], Left::by_rows(by_scores, lanes), q_rows, padded);
                product::<true>(by_queries, Left::by_columns(by_scores, lanes, block.len()), &keys[own], padded);
            }
            for (query, row) in block.zip(by_queries.chunks(padded)) {
                let (token, head) = self.locate(query);
                // SAFETY: this part's rows, and in them this task's heads, are its alone.
                unsafe { shares[0].write(self.first[0] + token, head * width, &row[..width]) };
            }
        }
        for (to, from) in shares[1..].iter().zip([by_keys, by_values]) {
            for (key, row) in from.chunks(padded).enumerate() {
                // SAFETY: likewise.
                unsafe { to.write(self.first[1] + key, self.kv_head * width, &row[..width]) };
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

/// Turns scores into weights, and the gradient by the weights into that by the unscaled scores.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn softmax_back(scores: &mut [f32], gradient: &mut [f32], lanes: usize, offsets: &[[f32; QUERY_BLOCK]; 2], scale: f32) {
    let [log_sums, means] = offsets.each_ref().map(|all| all.as_chunks::<LANES>().0);
    for (scores, gradient) in scores.chunks_exact_mut(lanes).zip(gradient.chunks_exact_mut(lanes)) {
        let (scores, gradient) = (scores.as_chunks_mut::<LANES>().0, gradient.as_chunks_mut::<LANES>().0);
        for ((scores, gradient), (log_sums, means)) in scores.iter_mut().zip(gradient).zip(log_sums.iter().zip(means)) {
            for lane in 0..LANES {
                scores[lane] = exp(scores[lane] - log_sums[lane]);
                gradient[lane] = scores[lane] * (gradient[lane] - means[lane]) * scale;
            }
        }
    }
}
