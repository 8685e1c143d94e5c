use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use rubrium_actors::{Failure, Figure, Firing, Index, Kind, Outputs, Ports, Role};
use serde::Deserialize;

use super::report;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agreement {}

#[async_trait(?Send)]
impl Role for Agreement {
    fn ports(&self) -> Ports {
        Ports::default().input("verdicts", Kind::Verdicts).input("labels", Kind::Verdicts).output(
            "scores",
            Kind::Scores,
            Index::Single,
        )
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let pairs = pairs(firing)?;
        let agreement = |among: fn(f64) -> bool| {
            Figure::mean(
                pairs.iter().filter(|(_, label)| among(*label)).map(|(said, label)| (said - label).abs() < 1e-6),
            )
        };
        let figures = [
            ("agreement", agreement(|_| true)),
            // Most labels are yes, so a judge that always says so would look good on the first figure alone.
            ("on_met", agreement(|label| label > 0.5)),
            ("on_unmet", agreement(|label| label <= 0.5)),
            ("judge_says_met", Figure::mean(pairs.iter().map(|(said, _)| *said))),
            ("labels_say_met", Figure::mean(pairs.iter().map(|(_, label)| *label))),
        ];
        Ok(vec![report(firing, figures)])
    }
}

fn pairs(firing: &Firing) -> Result<Vec<(f64, f64)>> {
    let flat = |port| {
        let rubrics = &firing.verdicts(port).context("no verdicts")?.rubrics;
        anyhow::Ok(rubrics.iter().flat_map(|graded| graded.met.concat()).collect::<Vec<_>>())
    };
    let (said, labels) = (flat("verdicts")?, flat("labels")?);
    ensure!(said.len() == labels.len(), "there are {} verdicts, but {} labels", said.len(), labels.len());
    Ok(said.into_iter().zip(labels).collect())
}
