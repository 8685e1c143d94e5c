//! Models: the [`Policy`] trait that an inference and training engine implements, and the actor that shares one.

mod actor;
pub(crate) mod digests;
mod memory;
mod policy;

pub(crate) use actor::Model;
pub use digests::{Digests, HashedFile};
pub(crate) use memory::share_out;
pub use memory::{Allotment, DevicePlan, Footprint, Gpus};
pub use policy::{Load, Policy, PolicySpec, Tokenizer};
