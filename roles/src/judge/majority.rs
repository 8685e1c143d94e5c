use anyhow::Context;
use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Value};
use serde::Deserialize;

use super::final_answer::{is_correct, marked};

/// Takes the commonest final answer for the truth, and the first of equals. An answer that marks none has no vote.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Majority {}

#[async_trait(?Send)]
impl Role for Majority {
    fn ports(&self) -> Ports {
        let output = |ports: Ports, name| ports.output(name, Kind::Scores, Index::Like("answers"));
        ["agrees", "share", "marked"].into_iter().fold(Ports::default().input("answers", Kind::Samples), output)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let answers = firing.samples("answers").context("no answers")?;
        let finals = Vec::from_iter(
            answers.iter().map(|answer| marked(&answer.text, false).filter(|given| !given.trim().is_empty())),
        );
        // Each answer joins the first that says the same.
        let (mut leaders, mut camps) = (Vec::<&str>::new(), Vec::new());
        for (answer, given) in answers.iter().zip(&finals) {
            camps.push(given.map(|given| {
                leaders.iter().position(|&leader| leader == given || is_correct(&answer.text, leader)).unwrap_or_else(
                    || {
                        leaders.push(given);
                        leaders.len() - 1
                    },
                )
            }));
        }
        let size = |camp: usize| camps.iter().filter(|own| **own == Some(camp)).count();
        let largest = (0..leaders.len()).rev().max_by_key(|&camp| size(camp));
        let share = largest.map_or(0, size) as f64 / answers.len().max(1) as f64;
        firing.metrics().mean("share", [share]);
        let agrees = camps.iter().map(|camp| f64::from(camp.is_some() && *camp == largest)).collect();
        let marked = finals.iter().map(|given| f64::from(given.is_some())).collect();
        Ok([agrees, vec![share; answers.len()].into(), marked].map(Value::Scores).into())
    }
}
