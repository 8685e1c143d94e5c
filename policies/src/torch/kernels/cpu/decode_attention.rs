//! Decode attention: a segment that has one query. Its time goes in fetching keys and values, so it takes all heads
//! together, and reads each row of the KV cache once, where it lies. `head_dim` must be a multiple of `LANES`.

use multiversion::multiversion;

use super::{
    arithmetic::LANES,
    matrix::{Matrix, cut},
    softmax,
};
use crate::torch::kernels::Segment;

/// Rows are taken this many at a time, while the next are fetched.
const BATCH: usize = 8;

type Lanes = [f32; LANES];

/// Fills the token's row of the output, and its LSE for each head.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
pub fn attend(segment: &Segment, qkv: [Matrix; 3], outputs: [&mut [f32]; 2], scratch: &mut Vec<f32>) {
    let ([queries, keys, values], [output, lse], rows) = (qkv, outputs, segment.key_rows().collect::<Vec<_>>());
    let (heads, head_dim, queries_per_kv) = (lse.len(), output.len() / lse.len(), output.len() / keys.width);
    let (count, padded, runs) = (rows.len(), rows.len().next_multiple_of(BATCH), head_dim / LANES);
    let [query, spare, scores, weights] =
        cut(scratch, [output.len(), BATCH * keys.width, heads * padded, heads * padded]);
    queries.read(segment.queries[0], 0, query);
    let mut later = [keys, values].into_iter().flat_map(|all| rows.iter().map(move |&row| (all, row)));
    let mut fetch = || _ = later.next().inspect(|(all, row)| all.prefetch(*row, 0, all.width));
    (0..BATCH).for_each(|_| fetch());

    for (n, rows) in rows.chunks(BATCH).enumerate() {
        let batch = read(&keys, rows, spare, &mut fetch);
        for (head, query) in query.as_chunks::<LANES>().0.chunks(runs).enumerate() {
            let (keys, mut sums) = (columns(&batch, head / queries_per_kv * runs, runs), [[0.0; LANES]; BATCH]);
            for (run, &query) in query.iter().enumerate() {
                for key in 0..BATCH {
                    sums[key] = add_product(sums[key], query, keys[key][run]);
                }
            }
            scores[head * padded + n * BATCH..][..BATCH].copy_from_slice(&totals(sums));
        }
    }
    for ((scores, weights), row_lse) in scores.chunks(padded).zip(weights.chunks_mut(padded)).zip(lse) {
        let (weights, beyond) = weights.split_at_mut(count);
        softmax(&scores[..count], (head_dim as f32).sqrt().recip(), [weights, std::slice::from_mut(row_lse), &mut []]);
        beyond.fill(0.0);
    }
    output.fill(0.0);
    for (n, rows) in rows.chunks(BATCH).enumerate() {
        let batch = read(&values, rows, spare, &mut fetch);
        for (head, output) in output.as_chunks_mut::<LANES>().0.chunks_mut(runs).enumerate() {
            let values = columns(&batch, head / queries_per_kv * runs, runs);
            let weights = weights[head * padded..].as_chunks::<BATCH>().0[n];
            for (run, output) in output.iter_mut().enumerate() {
                let mut sum = *output;
                for key in 0..BATCH {
                    sum = add_product(sum, [weights[key]; LANES], values[key][run]);
                }
                *output = sum;
            }
        }
    }
}

/// Places past the last of `rows` repeat the first. It calls `fetch` for each row that it reads.
#[inline(always)]
fn read<'a>(all: &'a Matrix, rows: &[usize], spare: &'a mut [f32], fetch: &mut impl FnMut()) -> [&'a [Lanes]; BATCH] {
    let mut batch: [&[Lanes]; BATCH] = [&[]; BATCH];
    for (n, (&row, spare)) in rows.iter().zip(spare.chunks_mut(all.width)).enumerate() {
        fetch();
        batch[n] = all.row(row, spare).as_chunks().0;
    }
    let first = batch[0];
    batch[rows.len()..].fill(first);
    batch
}

/// `count` runs of lanes from each row.
#[inline(always)]
fn columns<'a>(batch: &[&'a [Lanes]; BATCH], first: usize, count: usize) -> [&'a [Lanes]; BATCH] {
    let mut columns = *batch;
    for row in &mut columns {
        *row = &row[first..][..count];
    }
    columns
}

/// It takes values, since through references the compiler would go a lane at a time.
#[inline(always)]
fn add_product(mut sum: Lanes, a: Lanes, b: Lanes) -> Lanes {
    for lane in 0..LANES {
        sum[lane] = a[lane].mul_add(b[lane], sum[lane]);
    }
    sum
}

/// Adds up each one's lanes. Done for all together, it takes a few shuffles, and not a long chain for each.
#[inline(always)]
fn totals(sums: [Lanes; BATCH]) -> [f32; BATCH] {
    #[inline(always)]
    fn halved<const N: usize>(all: &[f32]) -> [f32; N] {
        let mut pairs = [0.0; N];
        for n in 0..N {
            pairs[n] = all[2 * n] + all[2 * n + 1];
        }
        pairs
    }
    // Unless they pass through memory, the compiler narrows the loop that made them.
    let sums = std::hint::black_box(sums);
    halved(&halved::<{ 2 * BATCH }>(&halved::<{ 4 * BATCH }>(&halved::<{ 8 * BATCH }>(sums.as_flattened()))))
}
