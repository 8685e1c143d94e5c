//! The inner loop of `linear` for processors that multiply bf16 two at a time. Each `f32` it is given holds such a pair.

use super::linear::Multiply;

/// Enough sums at once to cover the instruction's latency.
pub const TILE_ROWS: usize = 12;

/// Absent if this processor can't.
pub fn multiply() -> Option<Multiply> {
    #[cfg(target_arch = "x86_64")]
    if crate::torch::device::cpu_has_bf16() {
        // SAFETY: the processor has AVX-512 BF16, which implies AVX-512F.
        return Some(|block, panel, sums| unsafe { times_panel(block, panel, sums) });
    }
    None
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn times_panel(block: &[f32], panel: &[f32], sums: &mut [f32]) {
    use std::{
        arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps, _mm512_set1_ps, _mm512_setzero_ps},
        mem::transmute,
    };

    use super::arithmetic::{LANES, prefetch};

    let panel = panel.as_chunks::<LANES>().0;
    let depth = panel.len();
    assert!(block.len().is_multiple_of(depth));
    for (rows, sums) in block.chunks(TILE_ROWS * depth).zip(sums.as_chunks_mut::<{ TILE_ROWS * LANES }>().0) {
        // Rows past the last repeat it.
        let starts: [*const f32; TILE_ROWS] =
            std::array::from_fn(|n| rows[(n * depth).min(rows.len() - depth)..].as_ptr());
        let mut tile = [_mm512_setzero_ps(); TILE_ROWS];
        let mut add = |k: usize| {
            prefetch(starts[0].wrapping_add(TILE_ROWS * (depth + k)));
            for (sum, start) in tile.iter_mut().zip(starts) {
                // SAFETY: the panel and each row are `depth` long, and any bits make a vector.
                unsafe {
                    let weights = transmute::<__m512, __m512bh>(_mm512_set1_ps(*start.add(k)));
                    *sum =
                        _mm512_dpbf16_ps(*sum, transmute::<[f32; LANES], __m512bh>(*panel.get_unchecked(k)), weights);
                }
            }
        };
        // Four to a turn, or stepping the rows' addresses takes as many instructions as the products.
        for turn in 0..depth / 4 {
            for k in 0..4 {
                add(4 * turn + k);
            }
        }
        (depth / 4 * 4..depth).for_each(add);
        // SAFETY: both are that many `f32`s, and any bits make one.
        *sums = unsafe { transmute::<[__m512; TILE_ROWS], [f32; TILE_ROWS * LANES]>(tile) };
    }
}
