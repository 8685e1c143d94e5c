//! How good a classifier a judge is, over all the tasks' labelled verdicts together.

use rubrium_actors::Labelled;

pub const FIGURES: [&str; 8] =
    ["balanced_accuracy", "f1", "kappa", "auc", "calibration_error", "brier", "threshold", "balanced_at_threshold"];
const BINS: usize = 10;

/// Each with its task's number, from the lowest probability up. Those that have none come first.
pub struct Ranked(Vec<(usize, Labelled)>);

/// How much of a verdict's weight is labelled unmet, and how much met.
type Weights = [f64; 2];

impl Ranked {
    pub fn new<'a>(tasks: impl IntoIterator<Item = &'a [Labelled]>) -> Self {
        let numbered = tasks.into_iter().enumerate().flat_map(|(task, own)| own.iter().map(move |&one| (task, one)));
        let mut all = Vec::from_iter(numbered);
        all.sort_by(|(_, a), (_, b)| a.p.unwrap_or(-1.0).total_cmp(&b.p.unwrap_or(-1.0)));
        Self(all)
    }

    /// The [`FIGURES`], with each task counted so many times, as in a bootstrap. One that is undefined is NaN.
    pub fn figures(&self, counts: &[f64]) -> [f64; 8] {
        let weighed = |&(task, one): &(usize, Labelled)| {
            (task, one, [1.0 - one.label, one.label].map(|share| share * counts[task]))
        };
        let all: Vec<_> = self.0.iter().filter(|(task, _)| counts[*task] > 0.0).map(weighed).collect();
        let said @ [[tn, fn_], [fp, tp]] = confusion(all.iter().map(|(_, one, weights)| (one.met, *weights)));
        let kappa = 2.0 * (tp * tn - fn_ * fp) / ((tp + fp) * (fp + tn) + (tp + fn_) * (fn_ + tn));

        let scored = |keep: &dyn Fn(usize) -> bool| {
            Vec::from_iter(
                all.iter().filter(|(task, ..)| keep(*task)).filter_map(|(_, one, weights)| Some((one.p?, *weights))),
            )
        };
        let (whole, halves) = (scored(&|_| true), [0, 1].map(|half| scored(&|task| task % 2 == half)));
        // A threshold would flatter the verdicts that it was fitted on, so each half of the tasks gets the other's.
        let crossed = [threshold(&halves[1]), threshold(&halves[0])];
        let decided =
            halves.iter().zip(crossed).flat_map(|(half, cut)| half.iter().map(move |&(p, weights)| (p > cut, weights)));
        let at_threshold = if crossed.iter().any(|cut| cut.is_nan()) { f64::NAN } else { balanced(confusion(decided)) };
        let [calibration_error, brier] = calibration(&whole);
        let f1 = 2.0 * tp / (2.0 * tp + fp + fn_);
        [balanced(said), f1, kappa, auc(&whole), calibration_error, brier, threshold(&whole), at_threshold]
    }
}

fn total(all: impl IntoIterator<Item = Weights>) -> Weights {
    all.into_iter().fold([0.0; 2], |sum, one| [sum[0] + one[0], sum[1] + one[1]])
}

/// The weights of the verdicts of No, and of those of Yes.
fn confusion(all: impl Iterator<Item = (bool, Weights)> + Clone) -> [Weights; 2] {
    [false, true].map(|said| total(all.clone().filter(|one| one.0 == said).map(|one| one.1)))
}

fn balanced([[tn, fn_], [fp, tp]]: [Weights; 2]) -> f64 {
    (tp / (tp + fn_) + tn / (tn + fp)) / 2.0
}

/// Each distinct probability, with the weights at it and those below it.
fn steps(ranked: &[(f64, Weights)]) -> impl Iterator<Item = (f64, Weights, Weights)> {
    ranked.chunk_by(|a, b| a.0 == b.0).scan([0.0; 2], |below, tied| {
        let own = total(tied.iter().map(|one| one.1));
        Some((tied[0].0, own, std::mem::replace(below, total([*below, own]))))
    })
}

/// The chance that a met criterion has a higher probability than an unmet one. A tie counts half.
fn auc(ranked: &[(f64, Weights)]) -> f64 {
    let [unmet, met] = total(ranked.iter().map(|one| one.1));
    steps(ranked).map(|(_, own, below)| own[1] * (below[0] + own[0] / 2.0)).sum::<f64>() / (unmet * met)
}

/// The one with the best balanced accuracy, halfway between two probabilities.
fn threshold(ranked: &[(f64, Weights)]) -> f64 {
    let [unmet, met] = total(ranked.iter().map(|one| one.1));
    let cuts = steps(ranked).zip(steps(ranked).skip(1));
    let cuts = cuts.map(|((low, ..), (high, _, below))| (below[0] / unmet - below[1] / met, f64::midpoint(low, high)));
    cuts.filter(|(gain, _)| !gain.is_nan()).max_by(|a, b| a.0.total_cmp(&b.0)).map_or(f64::NAN, |(_, cut)| cut)
}

/// The expected calibration error, over bins of equal width, and the Brier score.
fn calibration(ranked: &[(f64, Weights)]) -> [f64; 2] {
    let (mut gaps, mut squares) = ([0.0; BINS], 0.0);
    for &(p, [unmet, met]) in ranked {
        gaps[((p * BINS as f64) as usize).min(BINS - 1)] += p * (unmet + met) - met;
        squares += unmet * p * p + met * (1.0 - p) * (1.0 - p);
    }
    let weight: f64 = total(ranked.iter().map(|one| one.1)).iter().sum();
    [gaps.map(f64::abs).iter().sum::<f64>() / weight, squares / weight]
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    /// Each is a task of its own.
    fn figures(all: &[(f64, f64)], counts: &[f64]) -> [f64; 8] {
        let tasks: Vec<_> = all.iter().map(|&(p, label)| [Labelled { met: p > 0.5, p: Some(p), label }]).collect();
        Ranked::new(tasks.iter().map(|task| &task[..])).figures(counts)
    }

    #[test]
    fn a_worked_example_gives_each_figure() {
        let all =
            [(0.15, 0.0), (0.65, 0.0), (0.95, 1.0), (0.75, 1.0), (0.45, 1.0), (0.95, 0.0), (0.85, 1.0), (0.55, 0.0)];
        // Yes for three of the four met, and for three of the four unmet. The halves' thresholds are 0.3 and 0.7.
        let expected = [0.5, 0.6, 0.0, 10.5 / 16.0, 3.2 / 8.0, 2.04 / 8.0, 0.7, 0.5];
        let found = figures(&all, &[1.0; 8]);
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-12), "{found:?}");
    }

    #[test]
    fn labels_of_one_kind_leave_undefined_what_needs_both() {
        let undefined = figures(&[(0.9, 1.0), (0.2, 1.0)], &[1.0; 2]).map(f64::is_nan);
        assert_eq!(undefined, [true, false, false, true, false, false, true, true]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn counts_and_shares_of_raters_are_as_repeated_verdicts(rows in vec((0..9, 0..3_usize, 0..3_usize), 2..24)) {
            let rows = [&[(1, 1, 1), (7, 2, 2)], &rows[..]].concat();
            let p = |eighths: i32| f64::from(eighths) / 8.0;
            let shares: Vec<_> = rows.iter().map(|&(eighths, yes, _)| (p(eighths), yes as f64 / 2.0)).collect();
            let found = figures(&shares, &Vec::from_iter(rows.iter().map(|row| row.2 as f64)));
            let both = |&(eighths, yes, count): &(i32, usize, usize)| [yes > 0, yes > 1].map(|met| (p(eighths), f64::from(met))).repeat(count);
            let each: Vec<_> = rows.iter().flat_map(both).collect();
            let repeated = figures(&each, &vec![1.0; each.len()]);
            prop_assert!((0..6).all(|n| (found[n] - repeated[n]).abs() < 1e-9), "{found:?} {repeated:?}");

            let of = |label: f64| each.iter().filter(move |one| one.1 == label).map(|one| one.0);
            let pairs: Vec<f64> = of(1.0).flat_map(|a| of(0.0).map(move |b| f64::from(a > b) + f64::from(a == b) / 2.0)).collect();
            prop_assert!((found[3] - crate::arithmetic::mean(&pairs)).abs() < 1e-9);
        }
    }
}
