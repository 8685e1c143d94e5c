use anyhow::Context;
use async_trait::async_trait;
use rubrium::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Sample, Value};
use serde::Deserialize;

/// Its fields are the node's options.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Brevity {
    words: std::num::NonZeroUsize,
}

#[async_trait(?Send)]
impl Role for Brevity {
    fn ports(&self) -> Ports {
        Ports::default().input("answers", Kind::Samples).output("scores", Kind::Scores, Index::Like("answers"))
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let answers = firing.samples("answers").context("no answers")?;
        let score = |answer: &Sample| 1.0 - answer.text.split_whitespace().count() as f64 / self.words.get() as f64;
        Ok(vec![Value::Scores(answers.iter().map(score).collect())])
    }
}
