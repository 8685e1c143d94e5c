use std::iter::repeat;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use rubrium_actors::{Failure, Figure, Firing, Index, Kind, Labelled, Outputs, Ports, Role};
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
        let (said, labels) = (flat(firing, "verdicts")?, flat(firing, "labels")?);
        if said.len() != labels.len() {
            return Err(anyhow!("there are {} verdicts, but {} labels", said.len(), labels.len()).into());
        }
        let [mut on_met, mut on_unmet, mut pooled] = <[Figure; 3]>::default();
        for (&(met, p), &(label, share)) in said.iter().zip(&labels) {
            // Where raters differ, the verdict is held against each of them.
            let raters = share.map_or([(label, 1.0), (0.0, 0.0)], |share| [(1.0, share), (0.0, 1.0 - share)]);
            for (label, weight) in raters {
                let among = if label > 0.5 { &mut on_met } else { &mut on_unmet };
                among.add(weight * f64::from((met - label).abs() < 1e-6), weight, []);
            }
            pooled.labelled.push(Labelled { met: met > 0.5, p, label: share.unwrap_or(f64::from(label > 0.5)) });
        }
        let figures = [
            ("agreement", Figure::share(on_met.part + on_unmet.part, on_met.whole + on_unmet.whole)),
            // Most labels are yes, so a judge that always says so would look good on the first figure alone.
            ("on_met", on_met),
            ("on_unmet", on_unmet),
            ("judge_says_met", Figure::mean(said.iter().map(|(met, _)| *met))),
            ("labels_say_met", Figure::mean(labels.iter().map(|(label, share)| share.unwrap_or(*label)))),
        ];
        let headline = report(firing, figures);
        firing.measure("verdicts", pooled);
        Ok(vec![headline])
    }
}

/// Each verdict on a port, with its probability.
fn flat(firing: &Firing, port: &str) -> Result<Vec<(f64, Option<f64>)>> {
    let rubrics = firing.verdicts(port).context("no verdicts")?.rubrics.iter();
    Ok(rubrics
        .flat_map(|graded| graded.met.concat().into_iter().zip(graded.p.concat().into_iter().chain(repeat(None))))
        .collect())
}
