//! Rubrium's roles, one to a file, over rubric arithmetic written as pure functions.

pub mod arithmetic;
pub mod checks;
mod consensus;
mod formula;
mod grader;
mod learning;
mod meta_verifier;
mod proposal;
mod python;
mod reasoner;
mod recall;
mod remember;
mod reward;
mod rubric_generator;
mod score;
mod task_rubric;

use rubrium_actors::Registry;

/// Adds every built-in role.
pub fn register(registry: Registry) -> Registry {
    let registry = registry
        .role::<task_rubric::TaskRubric>("task_rubric", "Sends the rubric that came with the task")
        .role::<recall::Recall>("recall", "Sends the task's pool, as last committed")
        .role::<reasoner::Reasoner>("reasoner", "Samples answers to the task")
        .role::<rubric_generator::RubricGenerator>("rubric_generator", "Proposes criteria that tell the answers apart")
        .role::<meta_verifier::MetaVerifier>("meta_verifier", "Keeps or rejects each proposed criterion")
        .role::<grader::Grader>("grader", "Judges each answer on each criterion, by its check or with a model")
        .role::<score::Score>("score", "Turns verdicts into a score for each answer")
        .role::<consensus::Consensus>("consensus", "Measures how far each proposal ranks the answers as the others do")
        .role::<remember::Remember>("remember", "Retires mastered criteria from the task's pool, and adds new ones")
        .role::<reward::Reward>("reward", "Gives each sample a reward by a formula");
    python::register(learning::register(registry))
}
