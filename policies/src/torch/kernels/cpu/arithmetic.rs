//! Loops that the compiler can vectorise. They are inlined, and so take the instructions that their caller may use.

use std::{f32::consts::LOG2_E, ops::Add};

pub const LANES: usize = 16;
/// With `LANES`, a tile takes 12 of AVX2's 16 registers.
pub const TILE_ROWS: usize = 6;

/// Within about one unit in the last place. Results below 1e-26 are 0, since their products would be subnormal, and slow.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let bounded = x.clamp(-61.0, 88.0);
    let rounded = bounded.mul_add(LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = power.mul_add(-LN_2[1], power.mul_add(-LN_2[0], bounded));
    let mut sum = 1.0 / 5040.0_f32;
    for term in SERIES {
        sum = sum.mul_add(rest, term);
    }
    let result = sum * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { result }
}

/// Folds pairs of values in several lanes at once, and then joins the lanes.
#[inline(always)]
pub fn fold(
    [a, b]: [&[f32]; 2],
    start: f32,
    add: impl Fn(f32, f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| add(lanes[lane], a[lane], b[lane]));
    }
    // Unless they pass through memory, the compiler narrows the loop's vectors to suit the joins below.
    let lanes = std::hint::black_box(lanes);
    let [w, x, y, z] = std::array::from_fn(|n| join(join(lanes[n], lanes[n + 8]), join(lanes[n + 4], lanes[n + 12])));
    a_rest.iter().zip(b_rest).fold(join(join(w, y), join(x, z)), |so_far, (&a, &b)| add(so_far, a, b))
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    fold([a, b], 0.0, |sum, a, b| a.mul_add(b, sum), f32::add)
}

/// Sets each of `out` from itself and the same place in each of `inputs`. It is quick on rows as short as a head.
#[inline(always)]
pub fn update<const N: usize>(out: &mut [f32], inputs: [&[f32]; N], formula: impl Fn(f32, [f32; N]) -> f32) {
    let inputs = inputs.map(|input| input[..out.len()].as_chunks::<LANES>());
    let (whole, rest) = out.as_chunks_mut::<LANES>();
    for (n, out) in whole.iter_mut().enumerate() {
        *out = std::array::from_fn(|lane| formula(out[lane], std::array::from_fn(|input| inputs[input].0[n][lane])));
    }
    for (n, out) in rest.iter_mut().enumerate() {
        *out = formula(*out, std::array::from_fn(|input| inputs[input].1[n]));
    }
}

#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch may name any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// Starts each row of `to` with a column of `from`, whose rows are `width` long.
#[inline(always)]
pub fn transpose(from: &[f32], width: usize, to: &mut [f32]) {
    let (height, stride) = (from.len() / width, to.len() / width);
    assert!(height <= stride);
    let mut done = 0;
    // The compiler would move a value at a time.
    #[cfg(target_arch = "x86_64")]
    if width.is_multiple_of(4) {
        use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
        done = height / 4 * 4;
        for column in (0..width / 4).map(|n| 4 * n) {
            for row in (0..height / 4).map(|n| 4 * n) {
                // SAFETY: the square is within both, and every x86-64 has SSE.
                unsafe {
                    let load = |n| _mm_loadu_ps(from.as_ptr().add((row + n) * width + column));
                    let (mut a, mut b, mut c, mut d) = (load(0), load(1), load(2), load(3));
                    _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
                    let mut store = |n, values| _mm_storeu_ps(to.as_mut_ptr().add((column + n) * stride + row), values);
                    _ = [store(0, a), store(1, b), store(2, c), store(3, d)];
                }
            }
        }
    }
    for (row, values) in from.chunks(width).enumerate().skip(done) {
        to.chunks_mut(stride).zip(values).for_each(|(to, value)| to[row] = *value);
    }
}

/// The left factor of a matmul. It is read a value at a time, so it may lie either way round.
#[derive(Clone, Copy)]
pub struct Lhs<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    /// From one row to the next, and from one column to the next.
    pub strides: [usize; 2],
}

impl<'a> Lhs<'a> {
    pub fn by_rows(values: &'a [f32], width: usize) -> Self {
        Self { values, rows: values.len() / width, strides: [width, 1] }
    }

    /// The first `rows` columns of `values`, as rows.
    pub fn by_columns(values: &'a [f32], width: usize, rows: usize) -> Self {
        Self { values, rows, strides: [1, width] }
    }

    /// Its rows from `row` on, times `COLUMNS` columns of `right` from `column` on, summed over `right`'s rows from
    /// `first` on. Rows past its last repeat it.
    /// `STREAMS` is for values that come from memory, in order: later rows are fetched meanwhile.
    #[inline(always)]
    pub fn tile<const STREAMS: bool, const COLUMNS: usize>(
        self,
        [row, column, first]: [usize; 3],
        right: &[f32],
        width: usize,
    ) -> [[f32; COLUMNS]; TILE_ROWS] {
        let ([row_stride, step], depth) = (self.strides, right.len() / width);
        assert!(column + COLUMNS <= width && (self.rows - 1) * row_stride + (depth - 1) * step < self.values.len());
        let left: [*const f32; TILE_ROWS] =
            std::array::from_fn(|n| self.values.as_ptr().wrapping_add((row + n).min(self.rows - 1) * row_stride));
        let mut sums = [[0.0; COLUMNS]; TILE_ROWS];
        for k in first..depth {
            if STREAMS {
                prefetch(left[0].wrapping_add(TILE_ROWS * (row_stride + k)));
            }
            // SAFETY: `k < depth`, and the assertion keeps these columns within the row.
            let right = unsafe { *right.as_ptr().add(k * width + column).cast::<[f32; COLUMNS]>() };
            for n in 0..TILE_ROWS {
                // SAFETY: the assertion covers the last row and the last `k`, and none here is later.
                let left = unsafe { *left[n].add(k * step) };
                for lane in 0..COLUMNS {
                    sums[n][lane] = left.mul_add(right[lane], sums[n][lane]);
                }
            }
        }
        sums
    }
}

/// Sets `out` to `left · right`, or adds that to it. `out` and `right` have rows of `width`, a multiple of `LANES`.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
pub fn matmul<const ADDS: bool>(out: &mut [f32], left: Lhs, right: &[f32], width: usize) {
    // AVX-512 has room for a wider tile, and needs one to keep busy.
    match multiversion::target::target_cfg_f!(target_feature = "avx512f") {
        true if width.is_multiple_of(3 * LANES) => by_tiles::<ADDS, { 3 * LANES }>(out, left, right, width),
        true if width.is_multiple_of(2 * LANES) => by_tiles::<ADDS, { 2 * LANES }>(out, left, right, width),
        _ => by_tiles::<ADDS, LANES>(out, left, right, width),
    }
}

#[inline(always)]
fn by_tiles<const ADDS: bool, const COLUMNS: usize>(out: &mut [f32], left: Lhs, right: &[f32], width: usize) {
    for row in (0..left.rows).step_by(TILE_ROWS) {
        for column in (0..width).step_by(COLUMNS) {
            let tile = left.tile::<false, COLUMNS>([row, column, 0], right, width);
            for (n, sums) in tile.iter().enumerate().take(left.rows - row) {
                let out = &mut out[(row + n) * width + column..][..COLUMNS];
                for lane in 0..COLUMNS {
                    out[lane] = if ADDS { out[lane] + sums[lane] } else { sums[lane] };
                }
            }
        }
    }
}
