//! A model: its files, its family's blocks, its forward and backward passes, and what they take in memory.

mod activation_cache;
mod blocks;
mod config;
mod families;
mod files;
mod loader;
mod lora;
mod memory;
mod prefix_tree;
mod sliding_window;
mod transformer;
mod weights;

pub use self::{
    activation_cache::{ActivationCache, CachedRow},
    blocks::{Activations, AttentionConfig, Gradient, Gradients, Heads, PassAttention, Rotation, scaled},
    config::Config,
    files::{ModelFiles, ModelSource},
    loader::{FrozenWeights, Trainable},
    lora::{Lora, merge},
    memory::{Limits, MemoryEstimate, Overrides},
    prefix_tree::{PrefixHash, PrefixTree, extend_hash},
    sliding_window::within_window,
    transformer::Transformer,
    weights::{TensorSpecs, WeightFiles, WeightWriter},
};
