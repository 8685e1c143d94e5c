//! The roles that train a model.

mod learner;
mod optimiser;
mod supervised;

use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<learner::Learner>("learner", "Trains a model on reward groups with GRPO, Dr. GRPO or GSPO")
        .role::<supervised::Supervised>("supervised", "Trains a model to write each task's completion")
}
