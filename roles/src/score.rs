use anyhow::Context;
use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Graded, Index, Kind, Outputs, Ports, Role, Value};
use serde::Deserialize;

use crate::arithmetic::{discriminating, mean_vector, scores};

/// Scores each answer on each rubric, and takes the mean over the rubrics. With no rubric, it is 0.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Score {
    /// Leaves out the criteria on which all answers have the same verdict.
    #[serde(default)]
    discriminating_only: bool,
}

#[async_trait(?Send)]
impl Role for Score {
    fn ports(&self) -> Ports {
        Ports::default().input("verdicts", Kind::Verdicts).output("scores", Kind::Scores, Index::AnswersOf("verdicts"))
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let verdicts = firing.verdicts("verdicts").context("no verdicts")?;
        let answers = if verdicts.paired { 1 } else { verdicts.answers };
        let score = |graded: &Graded| match self.discriminating_only {
            true => scores(discriminating(graded), answers),
            false => scores(graded.rows(), answers),
        };
        let by_rubric: Vec<Vec<f64>> = verdicts.rubrics.iter().map(score).collect();
        let scores = if verdicts.paired { by_rubric.concat() } else { mean_vector(&by_rubric, answers) };
        firing.metrics().mean("mean", scores.iter().copied());
        Ok(vec![Value::Scores(scores.into())])
    }
}
