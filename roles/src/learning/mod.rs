//! The roles that train a model.

mod learner;

use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry.role::<learner::Learner>("learner", "Trains a model on reward groups with GRPO")
}
