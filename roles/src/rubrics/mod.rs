//! The roles that make rubrics: given or proposed, then merged, filtered, and pooled between visits.

mod fixed_rubric;
mod merge;
pub(crate) mod own_rubric;
pub(crate) mod proposal;
mod recall;
mod remember;
mod rubric_generator;
mod select;
mod task_rubric;

use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<task_rubric::TaskRubric>("task_rubric", "Sends the rubric that came with the task")
        .role::<fixed_rubric::FixedRubric>("fixed_rubric", "Sends the same criteria for every task")
        .role::<recall::Recall>("recall", "Sends the task's pool, as last committed")
        .role::<rubric_generator::RubricGenerator>("rubric_generator", "Proposes criteria that tell the answers apart")
        .role::<own_rubric::OwnRubric>("own_rubric", "Reads the rubric that each sample wrote before its answer")
        .role::<merge::Merge>("merge", "Makes one rubric of several")
        .role::<select::Select>("select", "Keeps the criteria for which a formula of their verdicts holds")
        .role::<remember::Remember>("remember", "Retires mastered criteria from the task's pool, and adds new ones")
}
