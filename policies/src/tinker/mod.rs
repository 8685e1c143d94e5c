//! The tinker policy: a model that a server samples and trains, through the Tinker API. SkyRL serves that API.
//!
//! Each module imports only from those before it: `wire`, `client`, `session`, `tenancy`, `sampler`, `trainer`, `probe`, `learn`,
//! `checkpoint`, `judge`, `policy`, `spec`.

mod checkpoint;
mod client;
mod judge;
mod learn;
mod policy;
mod probe;
mod sampler;
mod session;
mod spec;
mod tenancy;
mod trainer;
mod wire;

pub use self::spec::TinkerSpec;
