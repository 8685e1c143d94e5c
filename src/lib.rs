//! Rubrium trains language models with rubrics as rewards, and lets the rubrics evolve with the model.
//!
//! A program with roles or policies of its own adds them to [`registry`] and hands that to [`main`].

mod agreement;
mod cli;
mod criteria;
mod doctor;
mod dry_run;
mod export;
mod grade;
mod health;
mod report;
mod run;
mod serve;
mod sweep;
mod table;
mod talk;
mod telemetry;
mod terminal;

use include_dir::{Dir, include_dir};
pub use rubrium_actors::*;
pub use rubrium_roles::{arithmetic, checks};

pub use self::{cli::main, run::run};

/// Every built-in role, policy and scenario.
pub fn registry() -> Registry {
    static SCENARIOS: Dir = include_dir!("$CARGO_MANIFEST_DIR/scenarios");
    rubrium_policies::register(rubrium_roles::register(Registry::default())).builtins(&SCENARIOS)
}
