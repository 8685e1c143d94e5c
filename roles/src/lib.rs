//! Rubrium's roles, one to a file, over rubric arithmetic written as pure functions.
//!
//! Each module imports only from those before it: `arithmetic`, `classification`, `checks`, `formula`, `python`,
//! `tools`, `generate`, `rubrics`, `judge`, `reward`, `learning`, `evaluation`.

pub mod arithmetic;
pub mod checks;
pub mod classification;
mod evaluation;
mod formula;
#[cfg(test)]
mod fuzz;
mod generate;
mod judge;
mod learning;
mod python;
mod reward;
mod rubrics;
mod tools;

pub use judge::LacksJudge;
pub use python::default_interpreter;
use rubrium_actors::Registry;

/// Adds every built-in role.
pub fn register(registry: Registry) -> Registry {
    let folders = [
        generate::register,
        rubrics::register,
        judge::register,
        reward::register,
        learning::register,
        evaluation::register,
        python::register,
    ];
    folders.into_iter().fold(registry, |registry, register| register(registry))
}
