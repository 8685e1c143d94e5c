//! Rubrium's core: the messages, the [`Role`] and [`Policy`] traits, scenario checking, and the driver.
//!
//! Each folder imports only from those before it: `types`, `runtime`, `telemetry`, `data`, `model`, `role`, `scenario`,
//! `run_folder`, `checkpoint`, `driver`.

pub mod checkpoint;
pub mod data;
pub mod driver;
mod model;
mod role;
pub mod run_folder;
mod runtime;
pub mod scenario;
mod telemetry;
mod types;

pub use data::hub_is_offline;
pub use model::*;
pub use role::*;
pub use runtime::*;
pub use scenario::Registry;
pub use types::*;
