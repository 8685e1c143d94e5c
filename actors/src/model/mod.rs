//! Models: the [`Policy`] trait that an inference and training engine implements, and the actor that shares one.

mod actor;
pub(crate) mod digests;
mod memory;
mod policy;

pub(crate) use actor::Model;
pub use digests::{Digests, HashedFile};
pub(crate) use memory::plan_devices;
pub use memory::{DevicePlan, Footprint, Gpus, ModelPlan};
pub use policy::{Demand, Load, Policy, PolicySpec, Tokenizer};
