//! A model: its files, its configuration and its arithmetic.

mod config;
mod files;
mod heads;
mod hub;
mod layer;
mod loader;
mod lora;
mod operators;
mod rope;
mod transformer;
mod weights;

pub use self::{
    config::Config,
    files::{ModelFiles, Source},
    heads::Heads,
    layer::Activations,
    loader::{Compute, Trained},
    lora::{Lora, merge},
    operators::{Gradient, Gradients},
    rope::Rotation,
    transformer::Transformer,
    weights::{Parts, WeightFiles, WeightWriter},
};
