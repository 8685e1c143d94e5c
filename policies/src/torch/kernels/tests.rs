//! Each device's kernels against autograd over the plain formulas, on seeded shapes.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::torch::{device::DeviceChoice, model::PrefixTree};

/// Each with the error that it may have, as a share of the largest value.
const KINDS: [(Kind, f64); 2] = [(Kind::Float, 1e-5), (Kind::BFloat16, 2e-2)];

/// A tensor's type and device.
type TensorOptions = (Kind, Device);

/// A GPU's kernels run on the CPU, and also on a GPU if there is one.
fn devices() -> Vec<Device> {
    let mut all = vec![Device::Cpu, DeviceChoice::Auto.resolve(0).unwrap()];
    all.dedup();
    all
}

/// Every set of kernels, in every place that it can run, with its tolerance there.
fn every() -> Vec<(&'static dyn Kernels, TensorOptions, f64)> {
    let gpus = devices().into_iter().map(|device| (gpu::on(device), device));
    let all = gpus.chain([(&cpu::Fused as &dyn Kernels, Device::Cpu)]);
    all.flat_map(|(kernels, device)| KINDS.map(|(kind, tolerance)| (kernels, (kind, device), tolerance))).collect()
}

fn put(tensor: &Tensor, (kind, device): TensorOptions) -> Tensor {
    tensor.to_kind(kind).to(device)
}

/// Values that bf16 holds exactly.
fn random(random: &mut ChaCha8Rng, shape: &[i64]) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(|_: i64| random.random_range(-2.0..2.0)).collect();
    Tensor::from_slice(&values).view(shape).to_kind(Kind::BFloat16).to_kind(Kind::Double)
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(found.size(), expected.size());
    let [error, largest] = [&(found.to(Device::Cpu) - expected), expected].map(|all| all.abs().max().double_value(&[]));
    assert!(error <= tolerance * (largest + 1.0), "{error} among values up to {largest}");
}

/// A formula's result, and the gradients w.r.t. its inputs.
fn derive<const N: usize>(
    inputs: &[Tensor; N],
    grad_output: &Tensor,
    formula: impl Fn(&[Tensor; N]) -> Tensor,
) -> (Tensor, Vec<Tensor>) {
    let inputs = inputs.each_ref().map(|input| input.detach().set_requires_grad(true));
    let result = formula(&inputs);
    (result.detach(), Tensor::run_backward(&[(&result * grad_output).sum(None)], &inputs, false, false))
}

fn rms_norm(x: &Tensor, weight: &Tensor) -> Tensor {
    x * (x.square().mean_dim(-1, true, None) + 0.1).rsqrt() * weight
}

fn plain_attention([queries, keys, values]: &[Tensor; 3], segments: &[Segment]) -> Tensor {
    let (rows, columns) = (queries.size()[0], keys.size()[0] as usize);
    let mut visible = vec![false; rows as usize * columns];
    for segment in segments {
        for (n, query) in segment.queries.iter().rev().enumerate() {
            let seen = segment.key_rows().take(segment.key_count() - n * usize::from(segment.is_causal));
            seen.for_each(|key| visible[query * columns + key] = true);
        }
    }
    let [q, k, v] = [queries, keys, values].map(|all| all.transpose(0, 1).unsqueeze(0));
    let mask = Tensor::from_slice(&visible).view([rows, -1]);
    Tensor::scaled_dot_product_attention(&q, &k, &v, Some(mask), 0.0, false, None, true).get(0).transpose(0, 1)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 16, ..ProptestConfig::default() })]

    #[test]
    fn matmul_rms_norm_and_swiglu_match_their_formulas(
        rows in 1..200i64, half in 1..250i64, outputs in 1..500i64, seed: u64,
    ) {
        let (cases, seeded) = (every(), &mut ChaCha8Rng::seed_from_u64(seed));
        let (x, grad_output) = (random(seeded, &[rows, 2 * half]) * 8.0_f64, random(seeded, &[rows, 2 * half]));
        let (matrix, weight) = (random(seeded, &[outputs, 2 * half]), random(seeded, &[2 * half]));
        let narrow = random(seeded, &[rows, half]);
        let (normed, grad_norm) = derive(&[x.copy(), weight.copy()], &grad_output, |[x, weight]| rms_norm(x, weight));
        let (gated, grad_gate) = derive(&[x.copy()], &narrow, |[x]| x.narrow(1, 0, half).silu() * x.narrow(1, half, half));
        let (product, few, bias) = (x.mm(&matrix.tr()), narrow.slice(1, 0, 9, 1), random(seeded, &[outputs]) * 64_f64);
        let grad_matrix = few.tr().mm(&x) + 100_f64;
        for (kernels, options, tolerance) in cases {
            let [x, grad_output, matrix, weight, narrow, few] = [&x, &grad_output, &matrix, &weight, &narrow, &few].map(|all| put(all, options));
            assert_close(&kernels.linear(&x, &matrix), &product, tolerance);
            let added = put(&grad_matrix.full_like(100), (Kind::Float, options.1));
            kernels.addmm_bf16(&added, [few, x.copy()].map(|all| all.to_kind(Kind::BFloat16)).each_ref());
            assert_close(&added, &grad_matrix, KINDS[1].1);
            assert_close(&kernels.linear_with_bias(&x, &matrix, &put(&bias, options)), &(&product + &bias), tolerance);
            assert_close(&kernels.rms_norm(&x, &weight, 0.1), &normed, tolerance);
            let (grad_x, grad_weight) = kernels.rms_norm_backward([&x, &weight], 0.1, &grad_output, true);
            assert_close(&grad_x, &grad_norm[0], tolerance);
            assert_close(&grad_weight.unwrap(), &grad_norm[1], tolerance);
            assert_close(&kernels.swiglu(&x), &gated, tolerance);
            assert_close(&kernels.swiglu_backward(&x, &narrow), &grad_gate[0], tolerance);
        }
    }

    #[test]
    fn a_matmul_of_whole_numbers_is_exact_at_any_width_and_offset(
        rows in 1..100i64, width in 1..120i64, outputs in 1..120i64, seed: u64,
    ) {
        let seeded = &mut ChaCha8Rng::seed_from_u64(seed);
        let layouts = [(width, 0), (width + 1, 0), (width, 1), (width + 1, 1)];
        for ((width, offset), kind) in layouts.into_iter().flat_map(|layout| KINDS.map(|(kind, _)| (layout, kind))) {
            let [x, weight] = [rows, outputs].map(|rows| random(seeded, &[rows, width + 2]).round().to_kind(kind));
            let [x, weight] = [x, weight].map(|wider| wider.narrow(1, offset, width));
            let exact = x.to_kind(Kind::Double).mm(&weight.to_kind(Kind::Double).tr());
            prop_assert!(cpu::Fused.linear(&x, &weight).equal(&exact.to_kind(kind)));
        }
    }

    #[test]
    fn softmax_takes_masked_and_far_apart_logits(words in 2..3000i64, spread in 0..7i32, temperature in 0.1..3.0f64, seed: u64) {
        let logits = random(&mut ChaCha8Rng::seed_from_u64(seed), &[5, words]) * 2_f64.powi(spread);
        _ = logits.slice(1, 1, None, 3).fill_(f64::NEG_INFINITY);
        let (scaled, expected) = (&logits / temperature, (&logits / temperature).softmax(1, None));
        for (kernels, options, tolerance) in every() {
            assert_close(&kernels.softmax(&put(&logits, options), temperature, options.0, false).probabilities, &expected, tolerance);
            let found = kernels.softmax(&put(&logits, options), temperature, Kind::Float, true);
            assert_close(&found.probabilities, &expected, 1e-5);
            assert_close(&found.lse, &scaled.logsumexp(1, true), 1e-6);
            assert_close(&found.entropies.unwrap(), &expected.special_entr().sum_dim_intlist(1, true, None), 1e-5);
        }
    }

    #[test]
    fn attention_over_segments_is_attention_under_the_trees_mask(
        sequences in vec((0..150usize, 1..90usize), 1..7), long in 0..2usize,
        kv_heads in 1..3i64, queries_per_kv in 1..4i64, eighths in 1..6i64, seed: u64,
    ) {
        let (cases, mut tree) = (every(), PrefixTree::default());
        for (n, (shared, own)) in sequences.into_iter().enumerate() {
            tree.insert(&[vec![0; shared], vec![1 + n as u32; own + 500 * long * usize::from(n == 1)]].concat());
        }
        let (seeded, rows, segments) = (&mut ChaCha8Rng::seed_from_u64(seed), tree.len(), tree.segments(0, |node| node));
        let [queries, keys, values, grad_output] =
            [queries_per_kv, 1, 1, queries_per_kv].map(|heads| random(seeded, &[rows as i64, heads * kv_heads, 8 * eighths]));
        let qkv = [queries, keys, values];
        let (expected, gradients) = derive(&qkv, &grad_output, |qkv| plain_attention(qkv, &segments));
        for (kernels, options, tolerance) in cases {
            let (attention, qkv) = (kernels.attention(segments.clone(), rows, options.1), qkv.each_ref().map(|all| put(all, options)));
            let attn_output = attention.forward(qkv.each_ref());
            assert_close(&attn_output[0], &expected, tolerance);
            let found = attention.backward(qkv.each_ref(), attn_output.each_ref(), &put(&grad_output, options));
            found.iter().zip(&gradients).for_each(|(found, expected)| assert_close(found, expected, tolerance));
        }
    }

    #[test]
    fn decode_attention_reads_scattered_keys_of_any_number(
        lengths in vec(1..700usize, 1..5), kv_heads in 1..4i64, queries_per_kv in 1..4i64,
        head_dim in prop_oneof![1..70i64, (1..9i64).prop_map(|lanes| 16 * lanes)], seed: u64,
    ) {
        let own = |(row, &length): (usize, &usize)| {
            Segment { queries: vec![row], keys: spans((0..length).map(|n| 1 + row + n / 16 * 20 + n % 16)), is_causal: false }
        };
        let mut segments: Vec<Segment> = lengths.iter().enumerate().map(own).collect();
        segments.push(Segment { queries: (0..lengths.len()).collect(), keys: spans([0]), is_causal: false });
        let (seeded, cache) = (&mut ChaCha8Rng::seed_from_u64(seed), [900, kv_heads, head_dim]);
        let qkv = [[lengths.len() as i64, queries_per_kv * kv_heads, head_dim], cache, cache].map(|shape| random(seeded, &shape));
        for (kind, tolerance) in KINDS {
            let attention = cpu::Fused.attention(segments.clone(), lengths.len(), Device::Cpu);
            let [found, _] = attention.forward(qkv.each_ref().map(|all| all.to_kind(kind)).each_ref());
            assert_close(&found, &plain_attention(&qkv, &segments), tolerance);
        }
    }

    #[test]
    fn paged_attention_reads_only_its_spans_at_any_padded_shape(
        groups in vec((1..1200usize, vec(1..40usize, 1..6)), 1..4), queries_per_kv in 1..4i64, seed: u64,
    ) {
        // From the top of the cache down, with gaps between them.
        let (mut segments, mut rows, mut top) = (Vec::new(), 0, 5000);
        let mut segment = |queries: Range<usize>, length: usize| {
            top -= length + 3;
            segments.push(Segment { queries: queries.collect(), keys: spans(top..top + length), is_causal: false });
        };
        for (prompt, outputs) in groups {
            segment(rows..rows + outputs.len(), prompt);
            outputs.iter().zip(rows..).for_each(|(&length, row)| segment(row..row + 1, length));
            rows += outputs.len();
        }
        let (devices, seeded, shape) = (devices(), &mut ChaCha8Rng::seed_from_u64(seed), PagedShape::of(&segments, rows));
        let qkv = [[shape.rows as i64, 2 * queries_per_kv, 8], [5000, 2, 8], [5000, 2, 8]].map(|shape| random(seeded, &shape));
        let expected = plain_attention(&[qkv[0].narrow(0, 0, rows as i64), qkv[1].copy(), qkv[2].copy()], &segments);
        // Slots that no segment names may hold anything.
        let unused = Tensor::ones([5000], tch::kind::DOUBLE_CPU).index_fill(0, &indices(segments.iter().flat_map(Segment::key_rows), Device::Cpu), 0);
        qkv[1..].iter().for_each(|all| _ = all.shallow_clone().masked_fill_(&unused.gt(0).view([-1, 1, 1]), f64::NAN));
        for (device, (kind, tolerance)) in devices.into_iter().flat_map(|device| KINDS.map(|kind| (device, kind))) {
            gpu::on(device);
            let paged = PagedAttention::new(shape, &upload(&shape.describe(&segments).collect::<Vec<_>>(), device), queries_per_kv);
            let [found, _] = paged.forward(qkv.each_ref().map(|all| put(all, (kind, device))).each_ref());
            assert_close(&found.narrow(0, 0, rows as i64), &expected, tolerance);
            prop_assert_eq!(found.isfinite().all().int64_value(&[]), 1);
        }
    }
}

#[test]
fn a_logit_that_is_not_a_number_spoils_its_lse() {
    for ((kernels, options, _), bad) in
        every().into_iter().flat_map(|case| [f32::NAN, f32::INFINITY].map(|bad| (case, bad)))
    {
        let found =
            kernels.softmax(&put(&Tensor::from_slice(&[1.0, bad, 2.0]).view([1, 3]), options), 1.0, Kind::Float, false);
        assert!(!found.lse.double_value(&[0, 0]).is_finite());
    }
}
