//! Rubrium's roles, one to a file, over rubric arithmetic written as pure functions.

pub mod arithmetic;
pub mod checks;
mod consensus;
mod evaluation;
mod final_answer;
mod fixed_rubric;
mod formula;
#[cfg(test)]
mod fuzz;
mod grader;
mod hints;
mod learning;
mod merge;
mod meta_verifier;
mod own_rubric;
mod passages;
mod proposal;
mod python;
mod reasoner;
mod recall;
mod remember;
mod reward;
mod rubric_generator;
mod score;
mod select;
mod sentence;
mod task_rubric;
mod variables;
mod write;

pub use grader::LACKS_JUDGE;
pub use python::default_interpreter;
use rubrium_actors::Registry;

/// Adds every built-in role.
pub fn register(registry: Registry) -> Registry {
    let registry = registry
        .role::<task_rubric::TaskRubric>("task_rubric", "Sends the rubric that came with the task")
        .role::<fixed_rubric::FixedRubric>("fixed_rubric", "Sends the same criteria for every task")
        .role::<passages::Passages>("passages", "Sends the task's passages, or finds some in a folder of documents")
        .role::<recall::Recall>("recall", "Sends the task's pool, as last committed")
        .role::<reasoner::Reasoner>("reasoner", "Samples answers to the task")
        .role::<rubric_generator::RubricGenerator>("rubric_generator", "Proposes criteria that tell the answers apart")
        .role::<own_rubric::OwnRubric>("own_rubric", "Reads the rubric that each sample wrote before its answer")
        .role::<merge::Merge>("merge", "Makes one rubric of several")
        .role::<meta_verifier::MetaVerifier>("meta_verifier", "Keeps or rejects each proposed criterion")
        .role::<grader::Grader>("grader", "Judges each answer on each criterion, by its check or with a model")
        .role::<final_answer::FinalAnswer>("final_answer", "Checks each final answer against the task's ground truth")
        .role::<select::Select>("select", "Keeps the criteria for which a formula of their verdicts holds")
        .role::<score::Score>("score", "Turns verdicts into a score for each answer")
        .role::<consensus::Consensus>("consensus", "Measures how far each proposal ranks the answers as the others do")
        .role::<remember::Remember>("remember", "Retires mastered criteria from the task's pool, and adds new ones")
        .role::<reward::Reward>("reward", "Gives each sample a reward by a formula")
        .role::<write::Write>("write", "Writes tasks out, with answers or a rubric, for a later phase");
    python::register(evaluation::register(learning::register(registry)))
}
