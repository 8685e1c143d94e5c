//! Rubrium's core: the messages, the [`Role`] and [`Policy`] traits, scenario checking, and the driver.

mod chat;
pub mod checkpoint;
pub mod clock;
pub mod data;
pub mod driver;
mod failure;
mod figure;
mod host;
mod memory;
mod message;
mod metrics;
mod model;
mod offline;
mod peers;
mod policy;
mod ports;
mod registry;
mod request;
mod role;
mod run_folder;
pub mod scenario;
pub mod settle;
mod spans;
mod store;
mod task;
mod template;
mod tensorboard;
mod timing;
mod update;
mod usage;
mod verdict;

pub use chat::ChatMessage;
pub use failure::{Failure, Faults, Skip, broken, suggestion};
pub use figure::Figure;
pub use memory::{Allotment, DevicePlan, Footprint, Gpus};
pub use message::{
    Criterion, Graded, Kind, Origin, Rejected, RewardGroup, Rubric, Sample, Tokens, Value, Verdicts, split_thinking,
};
pub use metrics::{METRICS_TARGET, Metrics};
pub use offline::hub_is_offline;
pub use peers::Peers;
pub use policy::{Load, Policy, PolicySpec, Tokenizer};
pub use ports::{Index, Input, Ports};
pub use registry::Registry;
pub use request::{Draw, Prompt, Purpose, Request, Sampling};
pub use role::{Effect, Firing, Outputs, Role};
pub use run_folder::{claim_folder, cost_of_run};
pub use store::{Pool, PoolChange, PoolEdit};
pub use task::{Episode, Task};
pub use template::{Template, jinja_environment};
pub use update::*;
pub use usage::{Budget, Meter, Usage};
pub use verdict::{Form, Levels, Verdict};
