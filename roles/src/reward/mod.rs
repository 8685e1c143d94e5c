//! The roles that turn verdicts into scores, and scores into rewards.

mod consensus;
mod score;
mod shaped;

use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<score::Score>("score", "Turns verdicts into a score for each answer")
        .role::<consensus::Consensus>("consensus", "Measures how far each proposal ranks the answers as the others do")
        .role::<shaped::Reward>("reward", "Gives each sample a reward by a formula")
}
