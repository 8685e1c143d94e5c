use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use minijinja::Value as Variable;
use rubrium_actors::{
    Criterion, Failure, Firing, Graded, Index, Input, Kind, Outputs, Ports, Rejected, Role, Rubric, Value, Verdicts,
};
use serde::Deserialize;

use crate::{
    arithmetic::{deviation, is_constant, is_mastered, mean, pearson},
    formula::{Formula, variables},
};

/// Keeps the criteria for which a formula of their verdicts holds.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Select {
    keep: Formula,
    /// Keeps no more than this many in all: those that `by` puts highest, and the earlier of equals.
    most: Option<usize>,
    by: Option<Formula>,
}

const FIELDS: [&str; 6] = ["weight", "tags", "mean", "std", "varies", "mastered"];

#[async_trait(?Send)]
impl Role for Select {
    fn ports(&self) -> Ports {
        Ports { reads: variables::reads([&self.keep].into_iter().chain(&self.by)), ..Ports::default() }
            .input("verdicts", Kind::Verdicts)
            .input("against", Input::from(Kind::Scores).optional())
            .other_inputs(Input::from(Kind::Scores).optional().aligned())
            .output("verdicts", Kind::Verdicts, Index::Like("verdicts"))
            .output("kept", Kind::Rubrics, Index::Single)
            .output("dropped", Kind::Rubrics, Index::Single)
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let wired = inputs.keys().filter(|port| *port != "verdicts");
        let wired = wired.map(|port| if port == "against" { "correlation" } else { port });
        let known: Vec<&str> =
            FIELDS.into_iter().chain(variables::CONTEXT.map(|(name, _)| name)).chain(wired).collect();
        [&self.keep].into_iter().chain(&self.by).flat_map(|formula| formula.unknown_variables(&known)).collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let verdicts = firing.verdicts("verdicts").context("no verdicts")?;
        let chosen = self.choose(firing, verdicts)?;
        let (mut kept, mut dropped, mut rubrics) = (Vec::new(), Vec::new(), Vec::new());
        for (n, graded) in verdicts.rubrics.iter().enumerate() {
            let mut left =
                Graded { rubric: Rubric { criteria: Vec::new(), ..graded.rubric.clone() }, ..Graded::default() };
            for (row, criterion) in graded.rubric.criteria.iter().enumerate() {
                if chosen.contains(&(n, row)) {
                    kept.push(criterion.clone());
                    left.copy_row(graded, row);
                } else {
                    dropped.push(criterion.clone());
                    left.rubric
                        .rejected
                        .push(Rejected { criterion: criterion.clone(), reason: "it was not selected".into() });
                }
            }
            rubrics.push(left);
        }
        firing.metrics().share("kept_share", kept.len() as f64, (kept.len() + dropped.len()) as f64);
        let verdicts = Verdicts { rubrics, ..**verdicts };
        Ok(vec![Value::Verdicts(verdicts.into()), Rubric::given(kept).into(), Rubric::given(dropped).into()])
    }
}

impl Select {
    /// The rubric and the row of each criterion to keep.
    fn choose(&self, firing: &Firing, verdicts: &Verdicts) -> Result<HashSet<(usize, usize)>> {
        let mut ranked = Vec::new();
        for (n, graded) in verdicts.rubrics.iter().enumerate() {
            for (row, (criterion, met)) in graded.rows().enumerate() {
                let variables = describe(firing, verdicts, [n, row], criterion, met)?;
                if self.keep.evaluate(variables.clone()).context("`keep` failed")? != 0.0 {
                    let rank = self.by.as_ref().map_or(Ok(0.0), |by| by.evaluate(variables)).context("`by` failed")?;
                    // Rounded, so that equals stay equal whatever order their verdicts were summed in.
                    ranked.push((rank as f32, (n, row)));
                }
            }
        }
        ranked.sort_by(|(a, _), (b, _)| b.total_cmp(a));
        Ok(ranked.into_iter().take(self.most.unwrap_or(usize::MAX)).map(|(_, place)| place).collect())
    }
}

fn describe(
    firing: &Firing,
    verdicts: &Verdicts,
    [rubric, row]: [usize; 2],
    criterion: &Criterion,
    met: &[f64],
) -> Result<Variable> {
    let values = [
        criterion.weight.into(),
        Variable::from(criterion.tags.clone()),
        mean(met).into(),
        deviation(met).into(),
        (!is_constant(met)).into(),
        is_mastered(&verdicts.rubrics[rubric], row).into(),
    ];
    let mut all: Vec<(&str, Variable)> =
        FIELDS.into_iter().zip(values).chain(variables::context(&firing.episode)).collect();
    for (port, scores) in firing.inputs.keys().filter_map(|port| Some((port, firing.scores(port)?))) {
        if port == "against" {
            ensure!(scores.len() == met.len(), "`against` needs a score for each answer that was judged");
            let scored = met.iter().copied().zip(scores.iter().copied()).filter(|(_, score)| !score.is_nan());
            let (met, scores): (Vec<_>, Vec<_>) = scored.unzip();
            all.push(("correlation", pearson(&met, &scores).into()));
        } else {
            ensure!(scores.len() == verdicts.rubrics.len(), "`{port}` needs a score for each rubric");
            all.push((port, variables::or_zero(scores[rubric]).into()));
        }
    }
    Ok(Variable::from_pairs(all))
}
