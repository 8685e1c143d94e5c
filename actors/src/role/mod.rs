//! Roles: the trait that every node's behaviour implements, its ports, and what it sees when it fires.

mod firing;
mod ports;

use anyhow::Result;
use async_trait::async_trait;
use indexmap::IndexMap;

pub use self::{
    firing::{Effect, Firing},
    ports::{Index, Input, Ports},
};
use crate::types::{Criterion, Declared, Failure, Kind, Task, Value};

/// One value for each declared output, in their order.
pub type Outputs = Vec<Value>;

/// A role is deserialised from its node's options, and fires once per episode when all its inputs have come.
///
/// Its checks change nothing. Only `prepare` and `observe` may leave anything behind for `fire`.
#[async_trait(?Send)]
pub trait Role {
    fn ports(&self) -> Ports;

    /// Which of its options are paths, secrets, or free to change when a run resumes.
    fn declared() -> Declared
    where
        Self: Sized,
    {
        &[]
    }

    /// What is wrong with its options, given the kind of each wired input.
    fn problems(&self, _inputs: &IndexMap<String, Kind>) -> Vec<String> {
        Vec::new()
    }

    /// Objects to a task before the run starts.
    fn check_task(&self, _task: &Task) -> Result<()> {
        Ok(())
    }

    /// Objects to a task's criteria before the run starts, if they are wired straight to this node.
    fn check_criteria(&self, _criteria: &[Criterion]) -> Result<()> {
        Ok(())
    }

    /// Reads or starts what it needs, given the names of its wired inputs. It is called once, before any task is read.
    fn prepare(&self, _inputs: &[&String]) -> Result<()> {
        Ok(())
    }

    /// Is shown each task that it will fire on, at least once and before the run, for what holds of a whole file. A task
    /// that it objects to is checked again once all have been shown.
    fn observe(&self, _task: &Task) {}

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure>;
}
