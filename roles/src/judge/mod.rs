//! The roles that judge: answers on criteria, and criteria themselves.

pub(crate) mod final_answer;
mod grader;
mod majority;
mod meta_verifier;
mod replies;

pub use grader::LacksJudge;
use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<meta_verifier::MetaVerifier>("meta_verifier", "Keeps or rejects each proposed criterion")
        .role::<grader::Grader>("grader", "Judges each answer on each criterion, by its check or with a model")
        .role::<majority::Majority>("majority", "Has the answers vote on the final answer")
        .role::<final_answer::FinalAnswer>("final_answer", "Checks each final answer against the task's ground truth")
}
