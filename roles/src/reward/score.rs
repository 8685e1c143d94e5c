use anyhow::Context;
use async_trait::async_trait;
use indexmap::{IndexMap, IndexSet};
use rubrium_actors::{
    Criterion, Effect, Failure, Figure, Firing, Graded, Index, Kind, Outputs, Ports, Role, Value, broken,
};
use serde::Deserialize;

use crate::arithmetic::{Sums, is_constant, is_desired, mean_vector, min_max};

/// Scores each answer on each rubric, and takes the mean over the rubrics. With no rubric, it is 0.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Score {
    /// Leaves out the criteria on which all answers have the same verdict.
    discriminating_only: bool,
    /// Counts only the criteria with this tag.
    only: Option<String>,
    /// Multiplies the weights of the criteria with each tag.
    scale: IndexMap<String, f64>,
    over: Over,
    /// Gives 1 if every criterion came out as desired, and 0 otherwise.
    all: bool,
    /// Stretches the group's scores to run from 0 to 1.
    min_max: bool,
    /// What 0 and 1 are reported as.
    range: Option<[f64; 2]>,
    /// In an evaluation, sums over all the tasks before it divides.
    pooled: bool,
    /// In an evaluation, bounds the mean but not each task.
    clip_mean: Option<[f64; 2]>,
}

/// What Σ w·I is divided by.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Over {
    /// The larger of the total positive and the total negative weight.
    #[default]
    Larger,
    /// The total positive weight, or 1 if there is none.
    Positive,
    Nothing,
}

#[async_trait(?Send)]
impl Role for Score {
    fn ports(&self) -> Ports {
        Ports::default().input("verdicts", Kind::Verdicts).output("scores", Kind::Scores, Index::AnswersOf("verdicts"))
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let rules = [
            (self.scale.values().all(|&factor| factor >= 0.0), "a `scale` can't be negative"),
            (self.clip_mean.is_none_or(|[low, high]| low <= high), "`clip_mean` must be [low, high]"),
            (!(self.pooled && self.min_max), "`min_max` scores can't be `pooled`"),
        ];
        broken(rules)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let verdicts = firing.verdicts("verdicts").context("no verdicts")?;
        let answers = if verdicts.paired { 1 } else { verdicts.answers };
        let counting_all =
            (!firing.episode.has_whole_group()).then(|| Self { discriminating_only: false, ..self.clone() });
        let score = |graded| {
            let (parts, whole) = counting_all.as_ref().unwrap_or(self).shares(graded, None, answers);
            parts.into_iter().map(|part| if whole > 0.0 { part / whole } else { part }).collect()
        };
        let by_rubric: Vec<Vec<f64>> = verdicts.rubrics.iter().map(score).collect();
        let scores = if verdicts.paired { by_rubric.concat() } else { mean_vector(&by_rubric, answers) };
        let scores = if self.min_max { min_max(&scores) } else { scores };
        let scores: Vec<f64> = scores.into_iter().map(|score| self.in_range(score, 1.0)).collect();
        firing.metrics().mean("mean", scores.iter().copied());
        if firing.episode.held_out && !self.min_max {
            firing.stage(Effect::Measure { name: None, figure: self.figure(&verdicts.rubrics, answers) });
        }
        Ok(vec![Value::Scores(scores.into())])
    }
}

impl Score {
    /// Each answer's sum on the criteria that count and have `tag`, and what it is divided by.
    fn shares(&self, graded: &Graded, tag: Option<&String>, answers: usize) -> (Vec<f64>, f64) {
        let counts = |(criterion, met): &(&Criterion, &[f64])| {
            self.only.iter().chain(tag).all(|tag| criterion.tags.contains(tag))
                && !(self.discriminating_only && is_constant(met))
        };
        let rows = || graded.rows().filter(counts);
        if self.all {
            // A gate on a tag passes a rubric that has no such criterion, but no answer passes for want of any.
            let is_empty = if self.discriminating_only { rows().count() } else { graded.rows().count() } == 0;
            let verdicts = || graded.rows().zip(&graded.met).filter(|(row, _)| counts(row));
            let is_flawless =
                |n: usize| !is_empty && verdicts().all(|((criterion, _), met)| is_desired(criterion, met[n]));
            return ((0..answers).map(|n| f64::from(is_flawless(n))).collect(), 1.0);
        }
        let factor =
            |criterion: &Criterion| criterion.tags.iter().filter_map(|tag| self.scale.get(tag)).product::<f64>();
        let sums = Sums::new(rows().map(|(criterion, met)| (criterion.weight * factor(criterion), met)), answers);
        let whole = match self.over {
            Over::Larger => sums.positive.max(sums.negative),
            Over::Positive => sums.positive,
            Over::Nothing => 1.0,
        };
        (sums.of_answers, whole)
    }

    fn in_range(&self, part: f64, whole: f64) -> f64 {
        self.range.map_or(part, |[low, high]| low * whole + (high - low) * part)
    }

    /// The same formula on the criteria of each tag, and on all. With no positive weight to divide by, a task is
    /// left out, but an empty rubric counts as the 0 that it scores.
    fn figure(&self, rubrics: &[Graded], answers: usize) -> Figure {
        let share = |tag: Option<&String>| {
            let mut sum = [0.0; 2];
            for graded in rubrics {
                let is_tagged = tag.is_none_or(|tag| graded.rubric.criteria.iter().any(|one| one.tags.contains(tag)));
                let (parts, whole) = self.shares(graded, tag, answers);
                let counts_anyway = !self.pooled && !matches!(self.over, Over::Positive);
                let whole = if whole == 0.0 && counts_anyway { 1.0 } else { whole };
                for part in parts.into_iter().filter(|_| is_tagged && whole > 0.0) {
                    let (part, whole) = if self.pooled { (part, whole) } else { (part / whole, 1.0) };
                    sum = [sum[0] + self.in_range(part, whole), sum[1] + whole];
                }
            }
            // A task with several answers weighs no more than one with one.
            sum.map(|total| total / (answers * rubrics.len()).max(1) as f64)
        };
        let criteria = rubrics.iter().flat_map(|graded| &graded.rubric.criteria);
        let tags: IndexSet<&String> = criteria.flat_map(|criterion| &criterion.tags).collect();
        let [part, whole] = share(None);
        let tags = tags.into_iter().map(|tag| (tag.clone(), share(Some(tag)))).collect();
        Figure { part, whole, tags, clip: self.clip_mean, ..Figure::default() }
    }
}

#[test]
fn no_answer_meets_all_of_nothing() {
    let scores = |options, graded: &Graded| Score::deserialize(options).unwrap().shares(graded, None, 2).0;
    let mut graded = Graded::default();
    assert_eq!(scores(serde_json::json!({ "all": true }), &graded), [0.0; 2]);
    graded.rubric.criteria.push(Criterion::new("It is right.", 1.0));
    graded.met.push(vec![0.0; 2]);
    assert_eq!(scores(serde_json::json!({ "all": true, "discriminating_only": true }), &graded), [0.0; 2]);
    assert_eq!(scores(serde_json::json!({ "all": true, "only": "essential" }), &graded), [1.0; 2]);
}
