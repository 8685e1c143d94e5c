//! `x · weightᵀ` for few rows. The libraries repack the weight on every call, or wait for memory and then compute;
//! this reads the weight where it lies, and fetches while it computes.

use multiversion::multiversion;
use tch::{Device, Tensor};

use super::{
    arithmetic::{LANES, Left, TILE_ROWS},
    matrix::{Matrix, cut, make_rows},
    threads,
};

/// Rows of the weight that are taken together: few enough to stay in a core's cache.
const BLOCK: usize = 8 * TILE_ROWS;

pub fn linear(x: &Tensor, weight: &Tensor) -> Tensor {
    let (inputs, weights) = (Matrix::of(x), Matrix::of(weight));
    let depth = inputs.width;
    assert_eq!(depth, weights.width);
    // Each is `LANES` rows of `x`, transposed.
    let [panels] =
        make_rows(inputs.rows.div_ceil(LANES), [(depth * LANES, tch::Kind::Float)], |panel, spare, [out]| {
            let [rows] = cut(spare, [LANES * depth]);
            for (lane, row) in rows.chunks_mut(depth).enumerate() {
                inputs.read((panel * LANES + lane).min(inputs.rows - 1), 0, row);
            }
            for (column, lanes) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                *lanes = std::array::from_fn(|lane| rows[lane * depth + column]);
            }
        });
    let panels = Matrix::of(&panels).as_slice().expect("made so");
    let made = Tensor::empty([inputs.rows as i64, weights.rows as i64], (x.kind(), Device::Cpu));
    let outputs = Matrix::of(&made);
    // One task for each thread, so that it reads one long stream.
    let together = weights.rows.div_ceil(tch::get_num_threads() as usize).next_multiple_of(TILE_ROWS);
    threads::for_each(weights.rows.div_ceil(together), |task, [widened, _]| {
        let end = weights.rows.min((task + 1) * together);
        for first in (task * together..end).step_by(BLOCK) {
            let count = BLOCK.min(end - first);
            let block = weights.as_slice().map(|all| &all[first * depth..][..count * depth]).unwrap_or_else(|| {
                let [block] = cut(widened, [count * depth]);
                block.chunks_mut(depth).enumerate().for_each(|(n, row)| weights.read(first + n, 0, row));
                block
            });
            for (panel, inputs) in panels.chunks(depth * LANES).enumerate() {
                let sums = times_panel(Left::by_rows(block, depth), inputs);
                for (row, sums) in (panel * LANES..outputs.rows).zip(&sums) {
                    // SAFETY: these columns of a new tensor belong to this task.
                    unsafe { outputs.write(row, first, &sums[..count]) };
                }
            }
        }
    });
    made
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn times_panel(block: Left, panel: &[f32]) -> [[f32; BLOCK]; LANES] {
    let mut sums = [[0.0; LANES]; BLOCK];
    for row in (0..block.rows).step_by(TILE_ROWS) {
        sums[row..][..TILE_ROWS].copy_from_slice(&block.tile::<true>(row, panel, LANES, 0));
    }
    let mut transposed = [[0.0; BLOCK]; LANES];
    for row in 0..BLOCK {
        for lane in 0..LANES {
            transposed[lane][row] = sums[row][lane];
        }
    }
    transposed
}
