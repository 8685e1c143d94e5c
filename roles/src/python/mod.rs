//! Roles and checks that are plain Python functions. The child's side is the `python` folder's package.

mod checks;
mod child;
mod loader;
mod models;
pub(crate) mod protocol;
mod role;
mod script;
mod trl;
mod values;

use rubrium_actors::Registry;

pub use self::loader::default_interpreter;
pub(crate) use self::{
    checks::{Call, Checks},
    child::Child,
    loader::{Interpreter, Loader, Timeout},
};

pub fn register(registry: Registry) -> Registry {
    registry
        .role::<role::Python>("python", "Calls a Python function for scores, a rubric, verdicts or JSON")
        .role::<trl::TrlReward>("trl_reward", "Scores each answer with a reward function written for TRL")
}
