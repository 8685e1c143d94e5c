//! `x · weightᵀ` in int8, with a scale for each row of both (W8A8). The product is oneDNN's.
//!
//! A few channels of a language model's activations are hundreds of times the rest, and would leave those no bits. So,
//! as in QuaRot, both sides are first turned by a Hadamard transform, which spreads them and keeps the product.

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::{
    arithmetic::{fold, larger},
    matrix::{Matrix, cut, for_rows},
};
use crate::torch::binding::operators::{qlinear, qlinear_prepack};

/// AVX2 adds pairs of products in 16 bits, which a weight of more than 7 could overflow.
const WEIGHT_MOST: f32 = 63.0;
const INPUT_MOST: f32 = 127.0;
/// oneDNN is fast only on unsigned inputs.
const ZERO_POINT: u8 = 128;
/// The transform leaves runs this long unmixed, so that all its steps are on whole vectors.
const SHORTEST_RUN: usize = 8;

pub struct Int8Matrix {
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor,
}

impl Int8Matrix {
    pub fn new(weight: &Tensor) -> Self {
        let (bytes, scales) = quantize(weight, WEIGHT_MOST, 0);
        let zero_points = Tensor::zeros(weight.size()[0], (Kind::Int64, Device::Cpu));
        Self { packed: qlinear_prepack(&bytes.view_dtype(Kind::Int8)), scales: scales.view(-1), zero_points }
    }

    pub fn linear(&self, x: &Tensor) -> Tensor {
        let (bytes, scales) = quantize(x, INPUT_MOST, ZERO_POINT);
        qlinear([&bytes, &self.packed, &self.scales, &self.zero_points], ZERO_POINT).g_mul_(&scales).to_kind(x.kind())
    }
}

/// The turned rows as bytes within `most` of `zero_point`, and a column of their scales.
fn quantize(rows: &Tensor, most: f32, zero_point: u8) -> (Tensor, Tensor) {
    let given = Matrix::of(rows);
    let bytes = Tensor::empty([given.rows as i64, given.width as i64], (Kind::Uint8, Device::Cpu));
    let column = Tensor::empty([given.rows as i64, 1], (Kind::Float, Device::Cpu));
    let (start, scales) = (bytes.data_ptr().expose_provenance(), Matrix::of(&column));
    for_rows(given.rows, given.width, |row, [buffer, _]| {
        let [values] = cut(buffer, [given.width]);
        given.read(row, 0, values);
        // SAFETY: each row of these new tensors belongs to one task.
        unsafe {
            let own = std::ptr::with_exposed_provenance_mut(start + row * given.width);
            let scale = quantize_row(values, most, zero_point, std::slice::from_raw_parts_mut(own, given.width));
            scales.write(row, 0, &[scale]);
        }
    });
    (bytes, column)
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn quantize_row(values: &mut [f32], most: f32, zero_point: u8, bytes: &mut [u8]) -> f32 {
    let mut run = values.len();
    while run.is_multiple_of(2) && run >= 2 * SHORTEST_RUN {
        for both in values.chunks_exact_mut(run) {
            let (left, right) = both.split_at_mut(run / 2);
            left.iter_mut().zip(right).for_each(|(left, right)| (*left, *right) = (*left + *right, *left - *right));
        }
        run /= 2;
    }
    let largest = fold([&*values; 2], f32::MIN_POSITIVE * most, |most, value, _| larger(most, value.abs()), larger);
    // Adding this leaves the nearest whole number in the lowest bits, where a cast would take a value at a time.
    let (factor, rounder) = (most / largest, 12_582_912.0 + f32::from(zero_point));
    bytes.iter_mut().zip(&*values).for_each(|(byte, value)| *byte = (value * factor + rounder).to_bits() as u8);
    // Every value has been added into the first run, so a NaN among them reaches the scale.
    let poison = values[..run].iter().sum::<f32>() * 0.0;
    largest / most / ((values.len() / run) as f32).sqrt() + poison
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(rows: i64, width: i64, seed: f64) -> Tensor {
        (Tensor::arange(rows * width, (Kind::Double, Device::Cpu)).square() * seed)
            .sin()
            .to_kind(Kind::Float)
            .view([rows, width])
    }

    #[test]
    fn the_product_is_close_at_any_width_though_rows_differ_in_size() {
        for (rows, width, kind) in [(1, 576, Kind::Float), (70, 2048, Kind::BFloat16), (5, 33, Kind::Float)] {
            let sizes = |rows| Tensor::logspace(-2, 2, rows, 10.0, (Kind::Float, Device::Cpu)).view([-1, 1]);
            let [x, weight] =
                [(rows, 0.7), (48, 0.3)].map(|(rows, seed)| (noise(rows, width, seed) * sizes(rows)).to_kind(kind));
            let exact = x.to_kind(Kind::Float).mm(&weight.to_kind(Kind::Float).tr());
            let scaled = |product: Tensor| (product / sizes(rows) / sizes(48).tr()).norm().double_value(&[]);
            let error = scaled(Int8Matrix::new(&weight).linear(&x) - &exact) / scaled(exact);
            assert!(error < 0.025, "{error} at a width of {width}");
        }
    }

    #[test]
    fn an_outlier_leaves_the_other_channels_their_bits() {
        let (x, weight) = (noise(8, 2048, 0.7), noise(48, 2048, 0.3));
        _ = x.narrow(1, 5, 1).fill_(300.0);
        let exact = x.mm(&weight.tr());
        let error = (Int8Matrix::new(&weight).linear(&x) - &exact).norm() / exact.norm();
        // Without the transform, all the others would round to 0, which loses a tenth of the product.
        assert!(error.double_value(&[]) < 0.025, "{error}");
    }

    #[test]
    fn zeros_stay_zeros_and_what_is_not_finite_stays_so() {
        let x = noise(3, 64, 0.7);
        _ = (x.get(0).fill_(0.0), x.get(1).get(37).fill_(f64::NAN));
        let product = Int8Matrix::new(&noise(4, 64, 0.3)).linear(&x);
        let sums = Vec::<f32>::try_from(product.abs().sum_dim_intlist(1, false, None)).unwrap();
        assert!(sums[0] == 0.0 && sums[1].is_nan() && sums[2] > 0.0, "{sums:?}");
    }
}
