//! Training: the policy gradient or SFT loss of packed micro-batches, a hand-written backward pass, and AdamW.

mod adamw;
mod checkpoint;
mod lm_head;
mod micro_batch;
mod pass;
mod rebalance;
mod trainer;

pub use self::{
    adamw::AdamW,
    checkpoint::CheckpointLayout,
    trainer::{RolloutState, Trainer, log_probs},
};
#[cfg(test)]
pub use self::{micro_batch::MicroBatch, pass::ForwardPass};
