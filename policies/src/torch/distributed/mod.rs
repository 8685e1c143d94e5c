//! Several processes: their rendezvous, their collectives, and data parallel training with ZeRO sharding.

mod all_to_all;
mod balance;
mod process_group;
mod rendezvous;
mod zero;

pub use self::{
    balance::balance,
    process_group::{ProcessGroup, join_peers},
    rendezvous::LaunchEnv,
    zero::{ParameterSlice, ReduceScatter},
};
