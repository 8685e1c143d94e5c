use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Graded, Index, Kind, Outputs, Ports, Role, Rubric, Task, Value, Verdicts};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::arithmetic::mean;

const FIELDS: [&str; 3] = ["eval", "labels", RATERS];
/// Where HealthBench has the verdicts of several raters on a row's one criterion.
const RATERS: &str = "binary_labels";
/// Its results have `criteria_met` in each criterion.
const GRADED_RUBRICS: [&str; 3] = ["rubric_items", "rubrics", "rubric"];

/// One answer's verdicts on the task's own rubric.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Labels {
    /// Holds a verdict for each criterion: true or false, a number from 0 to 1, or a list of several raters'.
    field: Option<String>,
}

#[async_trait(?Send)]
impl Role for Labels {
    fn ports(&self) -> Ports {
        Ports::default().output("verdicts", Kind::Verdicts, Index::Single)
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        self.graded(task).map(drop)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let rubrics = vec![self.graded(&firing.episode.task)?];
        Ok(vec![Value::Verdicts(Verdicts { answers: 1, paired: false, rubrics }.into())])
    }
}

impl Labels {
    /// Several raters give the majority's verdict, with their share as `p`.
    fn graded(&self, task: &Task) -> Result<Graded> {
        let ((field, labels), criteria) = (self.find(task)?, task.rubric.len());
        ensure!(labels.len() == criteria, "`{field}` has {} verdicts for {criteria} criteria", labels.len());
        let mut graded = Graded { rubric: Rubric::given(task.rubric.clone()), ..Graded::default() };
        for (n, label) in labels.iter().enumerate() {
            let value = |label: &Json| {
                let value =
                    label.as_bool().map(f64::from).or(label.as_f64()).filter(|value| (0.0..=1.0).contains(value));
                value.with_context(|| format!("`{field}[{n}]` must be true, false or from 0 to 1"))
            };
            let raters = label.as_array().filter(|raters| !raters.is_empty());
            let share =
                raters.map(|all| all.iter().map(value).collect::<Result<Vec<_>>>()).transpose()?.map(|all| mean(&all));
            graded.met.push(vec![share.map_or_else(|| value(label), |share| Ok(f64::from(share > 0.5)))?]);
            graded.p.push(vec![share]);
        }
        if graded.p.iter().flatten().all(Option::is_none) {
            graded.p.clear();
        }
        Ok(graded)
    }

    /// The field, and its entry for each criterion.
    fn find(&self, task: &Task) -> Result<(&str, Vec<Json>)> {
        let row = task.view();
        let usual = FIELDS.into_iter().filter(|field| row.has(field));
        let graded = GRADED_RUBRICS.into_iter().filter(|field| row.has(&format!("{field}.0.criteria_met")));
        let fields: Vec<&str> =
            self.field.as_deref().map_or_else(|| usual.chain(graded).collect(), |field| vec![field]);
        ensure!(
            fields.len() < 2,
            "`{}` could each be the verdicts; the node's `field` can name one",
            fields.join("` and `")
        );
        let field = *fields.first().with_context(|| {
            format!(
                "has no verdicts under `{}` or `criteria_met`; the node's `field` can name them",
                FIELDS.join("`, `")
            )
        })?;
        let found = row.get(field)?.unwrap_or_default();
        let list = found.as_array().cloned().or_else(|| serde_json::from_str(found.as_str()?).ok());
        let list: Vec<Json> = list.with_context(|| format!("has no list of verdicts under `{field}`"))?;
        let verdict = |entry: Json| entry.get("criteria_met").cloned().unwrap_or(entry);
        Ok((field, if field == RATERS { vec![list.into()] } else { list.into_iter().map(verdict).collect() }))
    }
}
