//! From what the judges said to one verdict, and from a group's verdicts to soft ones.

use rubrium_actors::Verdict;

use crate::arithmetic::mean;

/// Probabilities closer than this don't tell answers apart. Rounding in bf16 moves one by up to about 0.05.
const LEAST_SPREAD: f64 = 0.2;

/// One answer's verdict on one criterion.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Judgement {
    pub met: f64,
    pub p: Option<f64>,
    pub reason: String,
}

impl From<f64> for Judgement {
    fn from(met: f64) -> Self {
        Self { met, ..Self::default() }
    }
}

/// The median vote, with the mean probability. A vote that has none counts as certain.
pub fn tally(ballots: &[&Verdict], item: usize, threshold: Option<f64>) -> Judgement {
    let mut votes: Vec<f64> = ballots.iter().map(|ballot| ballot.values[item]).collect();
    let each: Vec<f64> = ballots.iter().zip(&votes).map(|(ballot, vote)| *ballot.p.get(item).unwrap_or(vote)).collect();
    let expected = mean(&each);
    let p = (ballots.len() > 1 || !ballots[0].p.is_empty()).then_some(expected);
    votes.sort_by(f64::total_cmp);
    let [low, high] = [votes[(votes.len() - 1) / 2], votes[votes.len() / 2]];
    let met = match p.zip(threshold) {
        Some((p, threshold)) => f64::from(p > threshold),
        None if high - expected < expected - low => high,
        None => low,
    };
    let agreeing = ballots.iter().find(|ballot| ballot.values[item] == met).unwrap_or(&ballots[0]);
    Judgement { met, p, reason: agreeing.reason.clone() }
}

/// Each answer's probability, with the odds scaled so that the threshold becomes a half. If they are too close to be
/// more than noise, which GRPO would scale up to whole advantages, all get their mean.
pub fn soften(row: &[Judgement], threshold: Option<f64>) -> Vec<f64> {
    let centred = |p: f64| threshold.map_or(p, |t| p * (1.0 - t) / (p * (1.0 - t) + (1.0 - p) * t));
    let values: Vec<f64> = row.iter().map(|one| one.p.map_or(one.met, centred)).collect();
    let spread = values.iter().copied().fold(0.0, f64::max) - values.iter().copied().fold(1.0, f64::min);
    let is_noise = spread < LEAST_SPREAD && row.iter().any(|one| one.p.is_some());
    if is_noise { vec![mean(&values); values.len()] } else { values }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::arithmetic::is_constant;

    fn tallied(ballots: &[(f64, Option<f64>)], threshold: Option<f64>) -> (f64, Option<f64>) {
        let verdict = |&(value, p): &(f64, Option<f64>)| Verdict {
            values: vec![value],
            p: Vec::from_iter(p),
            ..Verdict::default()
        };
        let verdicts: Vec<Verdict> = ballots.iter().map(verdict).collect();
        let Judgement { met, p, .. } = tally(&Vec::from_iter(&verdicts), 0, threshold);
        (met, p)
    }

    #[test]
    fn the_majority_decides_and_the_probabilities_break_a_tie() {
        assert_eq!(tallied(&[(1.0, None)], Some(0.9)), (1.0, None));
        assert_eq!(tallied(&[(1.0, Some(0.75))], Some(0.9)), (0.0, Some(0.75)));
        assert_eq!(tallied(&[(1.0, Some(0.625)), (0.0, Some(0.0)), (1.0, Some(0.5))], None), (1.0, Some(0.375)));
        assert_eq!(tallied(&[(0.0, Some(0.25)), (1.0, None)], None), (1.0, Some(0.625)));
        assert_eq!(tallied(&[(0.0, None), (1.0, None)], None), (0.0, Some(0.5)));
        assert_eq!(tallied(&[(1.0, None), (0.0, None), (0.25, None), (0.25, None)], None), (0.25, Some(0.375)));
    }

    fn row(ps: &[f64]) -> Vec<Judgement> {
        ps.iter().map(|&p| Judgement { p: Some(p), ..f64::from(p > 0.5).into() }).collect()
    }

    #[test]
    fn a_threshold_lets_a_lenient_judge_tell_answers_apart() {
        assert!(is_constant(&soften(&row(&[0.9, 0.99]), None)));
        let soft = soften(&row(&[0.9, 0.99]), Some(0.9));
        assert!((soft[0] - 0.5).abs() < 1e-12 && (soft[1] - 11.0 / 12.0).abs() < 1e-12, "{soft:?}");
        assert_eq!(soften(&[0.5.into(), 0.6.into()], None), [0.5, 0.6], "a check has no noise");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn noise_never_varies_even_across_a_half(odds in -4.0..4.0_f64, noise in vec(-0.39..0.39_f64, 1..16)) {
            let ps: Vec<f64> = noise.iter().map(|noise| 1.0 / (1.0 + (-odds - noise).exp())).collect();
            let soft = soften(&row(&ps), None);
            prop_assert!(is_constant(&soft) && (soft[0] - mean(&ps)).abs() < 1e-12);
        }
    }
}
