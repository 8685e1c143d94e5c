use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Graded, Index, Kind, Outputs, Ports, Role, Rubric, Task, Value, Verdicts};
use serde::Deserialize;
use serde_json::Value as Json;

/// One answer's verdicts on the task's own rubric.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Labels {
    /// Holds a verdict for each criterion: true or false, or a number from 0 to 1.
    field: String,
}

#[async_trait(?Send)]
impl Role for Labels {
    fn ports(&self) -> Ports {
        Ports::default().output("verdicts", Kind::Verdicts, Index::Single)
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        self.met(task).map(drop)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let task = &firing.episode.task;
        let graded = Graded { rubric: Rubric::given(task.rubric.clone()), met: self.met(task)?, ..Graded::default() };
        Ok(vec![Value::Verdicts(Verdicts { answers: 1, paired: false, rubrics: vec![graded] }.into())])
    }
}

impl Labels {
    fn met(&self, task: &Task) -> Result<Vec<Vec<f64>>> {
        let (field, criteria) = (&self.field, task.rubric.len());
        let labels = task.view().get(field)?.unwrap_or_default();
        let labels = labels.as_array().cloned().or_else(|| serde_json::from_str(labels.as_str()?).ok());
        let labels: Vec<Json> = labels.with_context(|| format!("has no list of verdicts under `{field}`"))?;
        ensure!(labels.len() == criteria, "`{field}` has {} verdicts for {criteria} criteria", labels.len());
        let value = |(n, label): (usize, &Json)| {
            let value = label.as_bool().map(f64::from).or(label.as_f64()).filter(|value| (0.0..=1.0).contains(value));
            Ok(vec![value.with_context(|| format!("`{field}[{n}]` must be true, false or from 0 to 1"))?])
        };
        labels.iter().enumerate().map(value).collect()
    }
}
