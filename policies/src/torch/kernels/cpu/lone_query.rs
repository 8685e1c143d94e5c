//! The attention of a part that has one token, as in decoding. Its time goes in fetching keys and values, so it takes
//! all heads together, and reads each row once, where it lies.

use multiversion::multiversion;

use super::{
    arithmetic::{add, dot},
    matrix::{Matrix, cut},
    softmax,
};
use crate::torch::kernels::Part;

/// How many rows early one is asked for.
const AHEAD: usize = 4;

/// Fills the token's row of the output, and its log-sum for each head.
#[multiversion(targets("x86_64+avx2+fma"))]
pub fn attend(part: &Part, qkv: [Matrix; 3], made: [&mut [f32]; 2], scratch: &mut Vec<f32>) {
    let ([queries, keys, values], [output, log_sums], count) = (qkv, made, part.key_count());
    let (heads, width, sharing) = (log_sums.len(), output.len() / log_sums.len(), output.len() / keys.width);
    let [query, spare, scores, weights] = cut(scratch, [output.len(), keys.width, heads * count, heads * count]);
    queries.read(part.queries[0], 0, query);
    let mut later = part.key_rows().map(|row| (keys, row)).chain(part.key_rows().map(|row| (values, row)));
    later.by_ref().take(AHEAD).for_each(|(all, row)| all.prefetch(row, 0, all.width));

    for (n, row) in part.key_rows().enumerate() {
        later.next().inspect(|(all, row)| all.prefetch(*row, 0, all.width));
        for (kv_head, key) in keys.row(row, spare).chunks_exact(width).enumerate() {
            for head in kv_head * sharing..(kv_head + 1) * sharing {
                scores[head * count + n] = dot(&query[head * width..][..width], key);
            }
        }
    }
    for ((scores, weights), log_sum) in scores.chunks(count).zip(weights.chunks_mut(count)).zip(log_sums) {
        softmax(scores, (width as f32).sqrt().recip(), [weights, std::slice::from_mut(log_sum), &mut []]);
    }
    output.fill(0.0);
    for (n, row) in part.key_rows().enumerate() {
        later.next().inspect(|(all, row)| all.prefetch(*row, 0, all.width));
        for (kv_head, value) in values.row(row, spare).chunks_exact(width).enumerate() {
            for head in kv_head * sharing..(kv_head + 1) * sharing {
                add(&mut output[head * width..][..width], weights[head * count + n], value);
            }
        }
    }
}
