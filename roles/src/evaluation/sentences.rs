use anyhow::Context;
use async_trait::async_trait;
use rubrium_actors::{Criterion, Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric, Sample, Value};
use serde::Deserialize;

use crate::checks::sentence;

/// With a paired grader, it lets a judge be asked about each sentence.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sentences {}

#[async_trait(?Send)]
impl Role for Sentences {
    fn ports(&self) -> Ports {
        Ports::default().input("answers", Kind::Samples).output("rubrics", Kind::Rubrics, Index::Like("answers"))
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let rubric = |answer: &Sample| {
            // A list's numbers would count as sentences.
            let sentences = sentence::split(&answer.text).filter(|sentence| sentence.contains(char::is_alphabetic));
            Rubric::given(sentences.map(|sentence| Criterion::new(sentence.trim(), 1.0)).collect())
        };
        Ok(vec![Value::Rubrics(firing.samples("answers").context("no answers")?.iter().map(rubric).collect())])
    }
}
