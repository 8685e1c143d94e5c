//! A model: its files, its configuration and its arithmetic.

mod attention;
mod config;
mod files;
mod hub;
mod rope;
mod transformer;
mod weights;

pub use self::{
    attention::TreeAttention,
    config::Config,
    files::{ModelFiles, WEIGHTS},
    rope::Rotation,
    transformer::{Transformer, linear},
    weights::{WeightFiles, WeightWriter},
};
