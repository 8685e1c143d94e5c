//! Scores, agreement and advantages.

use rubrium_actors::{Criterion, Graded, Sample};

/// 0 for no values.
pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

/// Those that are not missing.
pub fn scored(values: &[f64]) -> Vec<f64> {
    values.iter().copied().filter(|value| !value.is_nan()).collect()
}

fn bounds(values: &[f64]) -> (f64, f64) {
    values.iter().fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), &value| (low.min(value), high.max(value)))
}

/// Whether the values are equal up to rounding, even that of single precision.
pub fn is_constant(values: &[f64]) -> bool {
    let (low, high) = bounds(values);
    values.is_empty() || high - low <= 1e-12 + 5e-7 * low.abs().max(high.abs())
}

/// Each answer's Σ w·I, with the totals of the positive and of the negative weights.
pub struct Sums {
    pub of_answers: Vec<f64>,
    pub positive: f64,
    pub negative: f64,
}

impl Sums {
    pub fn new<'a>(rows: impl IntoIterator<Item = (f64, &'a [f64])>, answers: usize) -> Self {
        let mut sums = Self { of_answers: vec![0.0; answers], positive: 0.0, negative: 0.0 };
        for (weight, met) in rows {
            sums.positive += weight.max(0.0);
            sums.negative -= weight.min(0.0);
            sums.of_answers.iter_mut().zip(met).for_each(|(sum, met)| *sum += weight * met);
        }
        sums
    }
}

/// Each answer's Σ w·I / max(W⁺, W⁻). An empty rubric scores 0.
pub fn scores<'a>(rows: impl IntoIterator<Item = (&'a Criterion, &'a [f64])>, answers: usize) -> Vec<f64> {
    let sums = Sums::new(rows.into_iter().map(|(criterion, met)| (criterion.weight, met)), answers);
    let scale = sums.positive.max(sums.negative);
    sums.of_answers.into_iter().map(|sum| if scale > 0.0 { sum / scale } else { 0.0 }).collect()
}

/// Stretches the values to run from 0 to 1. Constant ones become 0.
pub fn min_max(values: &[f64]) -> Vec<f64> {
    let ((low, high), is_flat) = (bounds(values), is_constant(values));
    values.iter().map(|value| if is_flat { 0.0 } else { (value - low) / (high - low) }).collect()
}

/// The criteria whose verdicts differ among the answers.
pub fn discriminating(graded: &Graded) -> impl Iterator<Item = (&Criterion, &[f64])> {
    graded.rows().filter(|(_, met)| !is_constant(met))
}

/// Whether an answer did the desired thing: met a positive criterion, or avoided a negative one.
pub fn is_desired(criterion: &Criterion, met: f64) -> bool {
    met == f64::from(criterion.weight > 0.0)
}

/// Whether every answer did, and soft verdicts find no more to choose between them.
pub fn is_mastered(graded: &Graded, row: usize) -> bool {
    graded.met[row].iter().all(|&met| is_desired(&graded.rubric.criteria[row], met))
        && graded.soft.get(row).is_none_or(|soft| is_constant(soft))
}

/// The element-wise mean of vectors of length `length`; zeros if there are none.
pub fn mean_vector(vectors: &[impl AsRef<[f64]>], length: usize) -> Vec<f64> {
    (0..length).map(|n| mean(&vectors.iter().map(|vector| vector.as_ref()[n]).collect::<Vec<_>>())).collect()
}

fn centred(values: &[f64]) -> Vec<f64> {
    let mean = mean(values);
    values.iter().map(|value| value - mean).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The population's standard deviation.
pub fn deviation(values: &[f64]) -> f64 {
    let centred = centred(values);
    (dot(&centred, &centred) / values.len().max(1) as f64).sqrt()
}

/// 0 if either is constant.
pub fn pearson(a: &[f64], b: &[f64]) -> f64 {
    if is_constant(a) || is_constant(b) {
        return 0.0;
    }
    let (a, b) = (centred(a), centred(b));
    (dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()).clamp(-1.0, 1.0)
}

/// Each vector's correlation with the mean of the other non-constant ones.
pub fn peer_correlations(vectors: &[Vec<f64>]) -> Vec<f64> {
    let correlation = |(own, vector): (usize, &Vec<f64>)| {
        let peers = vectors.iter().enumerate().filter(|(n, peer)| *n != own && !is_constant(peer));
        pearson(vector, &mean_vector(&peers.map(|(_, peer)| peer).collect::<Vec<_>>(), vector.len()))
    };
    vectors.iter().enumerate().map(correlation).collect()
}

/// (r − mean) / (population std + `epsilon`), and exactly 0 for a constant group.
pub fn advantages(rewards: &[f64], epsilon: f64) -> Vec<f64> {
    if is_constant(rewards) {
        return vec![0.0; rewards.len()];
    }
    let scale = deviation(rewards) + epsilon;
    centred(rewards).iter().map(|reward| reward / scale).collect()
}

/// Each group of these samples' numbers. Most nodes' samples are one group.
pub fn groups<'a>(samples: &'a [Sample], mut numbers: &'a [f64]) -> impl Iterator<Item = (&'a [Sample], &'a [f64])> {
    samples
        .chunk_by(|a, b| a.group == b.group)
        .map(move |own| (own, numbers.split_off(..own.len()).expect("they line up")))
}

/// Applies `change` to each group's numbers, less those that are missing, which stay so.
pub fn by_group(samples: &[Sample], numbers: &[f64], change: impl Fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
    let mut changed = groups(samples, numbers).flat_map(|(_, own)| change(&scored(own)));
    numbers.iter().map(|&number| if number.is_nan() { number } else { changed.next().unwrap_or_default() }).collect()
}

/// The share of the criteria that have the commonest absolute weight.
pub fn commonest_weight_share<'a>(criteria: impl Iterator<Item = &'a Criterion>) -> f64 {
    let mut weights: Vec<f64> = criteria.map(|criterion| criterion.weight.abs()).collect();
    weights.sort_by(f64::total_cmp);
    weights.chunk_by(f64::eq).map(<[f64]>::len).max().unwrap_or(0) as f64 / weights.len().max(1) as f64
}

/// Shares `budget` evenly among `wants`. What a small one leaves unused goes to the others.
pub fn fair_shares(wants: &[usize], mut budget: usize) -> Vec<usize> {
    let mut smallest_first: Vec<usize> = (0..wants.len()).collect();
    smallest_first.sort_by_key(|&n| wants[n]);
    let mut shares = vec![0; wants.len()];
    for (served, n) in smallest_first.into_iter().enumerate() {
        shares[n] = wants[n].min(budget / (wants.len() - served));
        budget -= shares[n];
    }
    shares
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn rewards_equal_up_to_rounding_give_exactly_zero() {
        let single_precision = f64::from(0.35_f32);
        for rewards in [vec![0.35; 7], vec![0.35, 0.1 + 0.25, 0.7 / 2.0, single_precision], vec![0.1 + 0.2 - 0.3, 0.0]]
        {
            assert!(advantages(&rewards, 1e-6).iter().all(|&advantage| advantage == 0.0), "{rewards:?}");
        }
        assert!(advantages(&[0.35, 0.3501], 1e-6)[1] > 0.9);
    }

    #[test]
    fn groups_of_none_or_one_stay_finite() {
        assert!(advantages(&[], 1e-6).is_empty());
        assert_eq!(advantages(&[3.0], 1e-6), [0.0]);
        assert_eq!(peer_correlations(&[vec![0.0, 1.0]]), [0.0]);
    }

    #[test]
    fn peers_that_cancel_out_give_no_correlation() {
        assert_eq!(peer_correlations(&[vec![0.0, 0.3], vec![0.1, 0.7], vec![0.7, 0.1]])[0], 0.0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_score_is_bounded_and_ignores_the_scale_of_the_weights(rows in vec((-10..=10, any::<bool>()), 0..12)) {
            let score = |scale: f64| {
                let row =
                    |&(weight, met): &(i32, bool)| (Criterion::new("", scale * f64::from(weight)), [f64::from(met)]);
                let rows: Vec<_> = rows.iter().map(row).collect();
                scores(rows.iter().map(|(criterion, met)| (criterion, met.as_slice())), 1)[0]
            };
            prop_assert!(score(1.0).abs() <= 1.0);
            prop_assert!((score(1.0) - score(7.0)).abs() < 1e-12);
        }

        #[test]
        fn advantages_have_zero_mean_and_unit_variance(rewards in vec(-5.0..5.0, 3..16)) {
            let advantages = advantages(&rewards, 0.0);
            prop_assert!(mean(&advantages).abs() < 1e-9);
            prop_assert!((dot(&advantages, &advantages) / rewards.len() as f64 - 1.0).abs() < 1e-9);
        }

        #[test]
        fn fair_shares_spend_the_budget_and_cut_only_the_longest(
            wants in vec(0..100usize, 1..9), budget in 0..500usize,
        ) {
            let shares = fair_shares(&wants, budget);
            prop_assert_eq!(shares.iter().sum::<usize>(), budget.min(wants.iter().sum()));
            let largest = *shares.iter().max().unwrap();
            for (share, want) in shares.into_iter().zip(wants) {
                prop_assert!(share == want || (share < want && share + 1 >= largest));
            }
        }
    }
}
