use anyhow::{Result, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{Criterion, Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric, Task};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskRubric {
    /// Accepts tasks that have no rubric.
    optional: bool,
    /// Keeps only the criteria that have one of these tags.
    only: Vec<String>,
    /// By tag, the size of a criterion's weight. Its sign stays, so that a fault can't become a merit.
    weights: IndexMap<String, f64>,
}

impl TaskRubric {
    fn kept<'a>(&self, task: &'a Task) -> impl Iterator<Item = &'a Criterion> {
        let is_kept = |tags: &[String]| self.only.is_empty() || self.only.iter().any(|tag| tags.contains(tag));
        task.rubric.iter().filter(move |criterion| is_kept(&criterion.tags))
    }

    fn weighed(&self, criterion: &Criterion) -> Criterion {
        let size = criterion.tags.iter().find_map(|tag| self.weights.get(tag));
        Criterion { weight: size.map_or(criterion.weight, |size| size.copysign(criterion.weight)), ..criterion.clone() }
    }
}

#[async_trait(?Send)]
impl Role for TaskRubric {
    fn ports(&self) -> Ports {
        Ports { sends_task_rubric: true, ..Ports::default() }.output("rubrics", Kind::Rubrics, Index::Single)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let problem = |(tag, &size): (&String, &f64)| match Criterion::checked_weight(size) {
            Err(error) => Some(format!("`weights.{tag}`: {error}")),
            Ok(size) => {
                (size <= 0.0).then(|| format!("`weights.{tag}` must be above 0: a criterion keeps its own sign"))
            }
        };
        self.weights.iter().filter_map(problem).collect()
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        if !self.optional {
            ensure!(!task.rubric.is_empty(), "has no criteria; `run.fields.rubric` can say where they are");
            ensure!(self.kept(task).next().is_some(), "has no criterion tagged `{}`", self.only.join("` or `"));
        }
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let criteria = self.kept(&firing.episode.task).map(|criterion| self.weighed(criterion));
        Ok(vec![Rubric::given(criteria.collect()).into()])
    }
}
