//! What actors run on: the clock, quiescence, the other ranks, and a request to stop.

pub mod clock;
mod peers;
pub mod settle;
mod stop;

pub use peers::Peers;
pub use stop::Stop;
