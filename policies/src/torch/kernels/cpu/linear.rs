//! `x · weightᵀ` for few rows. The libraries repack the weight on every call, or wait for memory and then compute;
//! this reads the weight where it lies, and fetches while it computes.

use std::ops::Range;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::{
    arithmetic::{LANES, Lhs, TILE_ROWS, transpose},
    bf16_pairs,
    matrix::{Matrix, cut},
    threads,
};
use crate::torch::device::{cpu_has_amx, cpu_has_bf16};

/// Rows of the weight that are taken together: few enough to stay in a core's cache.
const BLOCK: usize = 4 * bf16_pairs::TILE_ROWS;
/// A panel is `LANES` rows of `x`, transposed. A task makes its own, since cores are slow to hand memory to each other.
const MAX_PANELS: usize = 4;
/// Terms are summed in runs of this many, since one long sum would round more.
const RUN: usize = 192;

/// Takes a block and a panel, and fills `LANES` sums for each of the block's rows.
pub type Multiply = fn(&[f32], &[f32], &mut [f32]);

/// With more rows than this, libtorch's repacking of the weight pays for itself.
pub fn max_rows(kind: Kind) -> i64 {
    match kind {
        Kind::BFloat16 if !cpu_has_bf16() => i64::MAX,
        Kind::BFloat16 if cpu_has_amx() => LANES as i64,
        _ => 512,
    }
}

pub fn linear(x: &Tensor, weight: &Tensor) -> Tensor {
    let (inputs, weights) = (Matrix::of(x), Matrix::of(weight));
    assert_eq!(inputs.width, weights.width);
    let made = Tensor::empty([inputs.rows as i64, weights.rows as i64], (x.kind(), Device::Cpu));
    let (matrices, multiply): (_, Multiply) = match (inputs.in_pairs(), weights.in_pairs(), bf16_pairs::multiply()) {
        (Some(inputs), Some(weights), Some(multiply)) => ([inputs, weights, Matrix::of(&made)], multiply),
        _ => ([inputs, weights, Matrix::of(&made)], times_panel),
    };
    // As few shares of the weight as keep every thread busy, so that each is one long stream.
    let (bands, thread_count) = (inputs.rows.div_ceil(MAX_PANELS * LANES), tch::get_num_threads() as usize);
    let shares = (1..thread_count).find(|shares| (bands * shares).is_multiple_of(thread_count)).unwrap_or(thread_count);
    threads::for_each(bands * shares, |task, [scratch, _]| {
        let rows = share(inputs.rows, LANES, task / shares, bands);
        fill(matrices, multiply, rows, share(weights.rows, bf16_pairs::TILE_ROWS, task % shares, shares), scratch);
    });
    made
}

/// The `n`th of `count` even shares of `0..length`, which are cut at multiples of `unit`.
fn share(length: usize, unit: usize, n: usize, count: usize) -> Range<usize> {
    let start = |n: usize| length.min(length.div_ceil(unit) * n / count * unit);
    start(n)..start(n + 1)
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn fill(matrices: [Matrix; 3], multiply: Multiply, rows: Range<usize>, columns: Range<usize>, scratch: &mut Vec<f32>) {
    let ([inputs, weights, outputs], depth) = (matrices, matrices[0].width);
    // Each tile fetches the one after it.
    columns.clone().take(bf16_pairs::TILE_ROWS).for_each(|column| weights.prefetch(column, 0, depth));
    let [panels, spare, sums, by_lane] =
        cut(scratch, [rows.len().next_multiple_of(LANES) * depth, BLOCK * depth, BLOCK * LANES, BLOCK * LANES]);
    for (first, panel) in rows.clone().step_by(LANES).zip(panels.chunks_mut(LANES * depth)) {
        let given = inputs.rows(first..rows.end.min(first + LANES), spare);
        if given.len() < panel.len() {
            // What was there may be subnormal, and so slow.
            panel.fill(0.0);
        }
        transpose(given, depth, panel);
    }
    for column in columns.clone().step_by(BLOCK) {
        let count = BLOCK.min(columns.end - column);
        let block = weights.rows(column..column + count, spare);
        for (first, panel) in rows.clone().step_by(LANES).zip(panels.chunks(LANES * depth)) {
            let own = first..rows.end.min(first + LANES);
            own.clone().for_each(|row| outputs.prefetch(row, column, count));
            multiply(block, panel, sums);
            transpose(sums, LANES, by_lane);
            for (row, sums) in own.zip(by_lane.chunks(BLOCK)) {
                // SAFETY: these rows and columns of a new tensor belong to this task.
                unsafe { outputs.write(row, column, &sums[..count]) };
            }
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn times_panel(block: &[f32], panel: &[f32], sums: &mut [f32]) {
    let block = Lhs::by_rows(block, panel.len() / LANES);
    for (row, sums) in (0..block.rows).step_by(TILE_ROWS).zip(sums.as_chunks_mut::<{ TILE_ROWS * LANES }>().0) {
        for first in (0..panel.len() / LANES).step_by(RUN) {
            let tile =
                block.tile::<true, LANES>([row, 0, first], &panel[..panel.len().min((first + RUN) * LANES)], LANES);
            sums.iter_mut()
                .zip(tile.as_flattened())
                .for_each(|(sum, part)| *sum = if first > 0 { *sum + part } else { *part });
        }
    }
}
