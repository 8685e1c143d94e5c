//! The roles that train a model.

mod dpo;
mod groups;
mod learner;
mod optimiser;
mod supervised;

use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<learner::Learner>("learner", "Trains a model on reward groups with GRPO, Dr. GRPO or GSPO")
        .role::<dpo::Dpo>("dpo", "Trains a model by DPO, on each group's best and worst or on the task's pair")
        .role::<supervised::Supervised>("supervised", "Trains a model to write each task's completion")
}
