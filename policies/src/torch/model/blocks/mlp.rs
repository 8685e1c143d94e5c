//! A layer's feed-forward network: one gated MLP, or a mixture of them.

use anyhow::Result;
use tch::Tensor;

use super::{Cost, ExpertsConfig, Gradients, Linear, LinearConfig, experts::Experts};
use crate::torch::{kernels::Kernels, model::loader::Loader};

/// Each gates the second half of a row by its first.
#[derive(Clone, Copy, PartialEq)]
pub enum Activation {
    SwiGlu,
    /// With GELU's tanh approximation.
    GeGlu,
}

impl Activation {
    fn forward(self, kernels: &dyn Kernels, gate_up: &Tensor) -> Tensor {
        if self == Self::SwiGlu {
            return kernels.swiglu(gate_up);
        }
        let halves = gate_up.chunk(2, 1);
        halves[0].gelu("tanh").g_mul_(&halves[1])
    }

    fn backward(self, kernels: &dyn Kernels, gate_up: &Tensor, grad_output: &Tensor) -> Tensor {
        if self == Self::SwiGlu {
            return kernels.swiglu_backward(gate_up, grad_output);
        }
        let halves = gate_up.chunk(2, 1);
        Tensor::cat(
            &[halves[0].gelu_backward(&(grad_output * &halves[1]), "tanh"), halves[0].gelu("tanh") * grad_output],
            1,
        )
    }
}

#[derive(Clone)]
pub struct DenseConfig {
    pub gate_up_proj: LinearConfig,
    pub down_proj: LinearConfig,
    pub activation: Activation,
}

#[derive(Clone)]
pub enum MlpConfig {
    Dense(DenseConfig),
    Experts(ExpertsConfig),
}

impl From<DenseConfig> for MlpConfig {
    fn from(dense: DenseConfig) -> Self {
        Self::Dense(dense)
    }
}

impl MlpConfig {
    pub fn linears(&self) -> Vec<&LinearConfig> {
        match self {
            Self::Dense(dense) => vec![&dense.gate_up_proj, &dense.down_proj],
            Self::Experts(_) => Vec::new(),
        }
    }

    pub fn cost(&self) -> Cost {
        match self {
            Self::Dense(DenseConfig { gate_up_proj, down_proj, .. }) => {
                gate_up_proj.cost() + down_proj.cost() + Cost::of_activations(gate_up_proj.output())
            }
            Self::Experts(experts) => experts.cost(),
        }
    }
}

/// What the backward pass needs. Each has a row for each token.
pub struct MlpActivations {
    /// The output of `gate_up_proj`, before the activation. In a mixture, that of each of the token's experts in turn.
    pub gate_up: Tensor,
    /// In a mixture, the experts that each token was routed to, and then their gates.
    pub routing: Option<Tensor>,
}

pub enum Mlp {
    Dense { gate_up_proj: Linear, down_proj: Linear, activation: Activation },
    Experts(Experts),
}

impl Mlp {
    pub fn load(loader: &mut Loader, config: &MlpConfig) -> Result<Self> {
        Ok(match config {
            MlpConfig::Dense(dense) => Self::Dense {
                gate_up_proj: loader.linear(&dense.gate_up_proj)?,
                down_proj: loader.linear(&dense.down_proj)?,
                activation: dense.activation,
            },
            MlpConfig::Experts(experts) => Self::Experts(Experts::load(loader, experts)?),
        })
    }

    pub fn refresh(&self) {
        if let Self::Dense { gate_up_proj, down_proj, .. } = self {
            [gate_up_proj, down_proj].into_iter().for_each(Linear::refresh);
        }
    }

    pub fn forward_gate_up(&self, x: &Tensor) -> MlpActivations {
        match self {
            Self::Dense { gate_up_proj, .. } => MlpActivations { gate_up: gate_up_proj.forward(x), routing: None },
            Self::Experts(experts) => experts.forward_gate_up(x),
        }
    }

    pub fn forward_down(&self, saved: &MlpActivations) -> Tensor {
        match self {
            Self::Dense { down_proj, activation, .. } => {
                down_proj.forward(&activation.forward(down_proj.weight.kernels, &saved.gate_up))
            }
            Self::Experts(experts) => experts.forward_down(saved),
        }
    }

    /// Returns the gradient w.r.t. `x`.
    pub fn backward(
        &self,
        x: &Tensor,
        saved: MlpActivations,
        grad_output: &Tensor,
        gradients: &mut Gradients,
    ) -> Tensor {
        match self {
            Self::Dense { gate_up_proj, down_proj, activation } => {
                let (kernels, gate_up) = (down_proj.weight.kernels, &saved.gate_up);
                let grad_gated = down_proj.backward(&activation.forward(kernels, gate_up), grad_output, gradients);
                gate_up_proj.backward(x, &activation.backward(kernels, gate_up, &grad_gated), gradients)
            }
            Self::Experts(experts) => experts.backward(x, &saved, grad_output, gradients),
        }
    }
}
