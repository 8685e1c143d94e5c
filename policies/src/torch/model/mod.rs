//! A model: its files, its configuration, its forward and backward passes, and what they take in memory.

mod activation_cache;
mod config;
mod files;
mod heads;
mod hub;
mod layer;
mod loader;
mod lora;
mod memory;
mod operators;
mod prefix_tree;
mod rope;
mod transformer;
mod weights;

pub use self::{
    activation_cache::{ActivationCache, CachedRow},
    config::Config,
    files::{ModelFiles, ModelSource},
    heads::Heads,
    layer::Activations,
    loader::{FrozenWeights, Trainable},
    lora::{Lora, merge},
    memory::{Limits, MemoryEstimate, Overrides},
    operators::{Gradient, Gradients},
    prefix_tree::{PrefixHash, PrefixTree, extend_hash},
    rope::Rotation,
    transformer::Transformer,
    weights::{TensorSpecs, WeightFiles, WeightWriter},
};
