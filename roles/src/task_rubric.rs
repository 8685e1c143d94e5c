use anyhow::{Result, ensure};
use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric, Task};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TaskRubric {
    /// Accepts tasks that have no rubric.
    #[serde(default)]
    optional: bool,
}

#[async_trait(?Send)]
impl Role for TaskRubric {
    fn ports(&self) -> Ports {
        Ports { sends_task_rubric: true, ..Ports::default() }.output("rubrics", Kind::Rubrics, Index::Single)
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        ensure!(
            self.optional || !task.rubric.is_empty(),
            "has no criteria under `rubric`, `rubrics` or `decomposed_questions`"
        );
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        Ok(vec![Rubric::given(firing.episode.task.rubric.clone()).into()])
    }
}
