//! The blocks that families are made of. Each has a config, which names its tensors and states its cost, and a forward
//! and a backward pass.

mod attention;
mod experts;
mod heads;
mod layer;
mod linear;
mod mlp;
mod norm;
mod rope;
mod weight;

use std::{iter::Sum, ops::Add};

use tch::Tensor;

pub use self::{
    attention::{AttentionConfig, PassAttention},
    experts::ExpertsConfig,
    heads::Heads,
    layer::{Activations, Layer, LayerConfig, Residual},
    linear::{Linear, LinearConfig, LoraAdapter},
    mlp::{Activation, DenseConfig, MlpConfig},
    norm::{NormConfig, RmsNorm},
    rope::{Rope, Rotation},
    weight::{Gradient, Gradients, Weight},
};

/// Launches nothing for a factor of 1.
pub fn scaled(x: Tensor, factor: f64) -> Tensor {
    if factor == 1.0 { x } else { x * factor }
}

/// What a block takes, in values. Norms' weights and biases are too small to count.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub parameters: usize,
    /// For each unit of LoRA's rank.
    pub adapters: usize,
    /// For each token: what the backward pass needs, and what the KV cache holds.
    pub activations: usize,
    pub cached: usize,
}

impl Cost {
    fn of_activations(count: i64) -> Self {
        Self { activations: count as usize, ..Self::default() }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            parameters: self.parameters + other.parameters,
            adapters: self.adapters + other.adapters,
            activations: self.activations + other.activations,
            cached: self.cached + other.cached,
        }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::add)
    }
}
