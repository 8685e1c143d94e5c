//! RMSNorm, forward and backward.

use std::rc::Rc;

use tch::Tensor;

use super::{Gradient, Gradients, Weight};
use crate::torch::model::TensorSpecs;

/// Its gain is `scale · (offset + weight)`.
#[derive(Clone)]
pub struct NormConfig {
    pub name: String,
    pub size: i64,
    pub epsilon: f64,
    pub offset: f64,
    pub scale: f64,
}

impl NormConfig {
    pub fn weights(&self) -> TensorSpecs {
        vec![(format!("{}.weight", self.name), vec![self.size])]
    }
}

pub struct RmsNorm {
    pub config: NormConfig,
    weight: Rc<Weight>,
    /// Absent where it is the weight itself.
    own_gain: Option<Tensor>,
}

impl RmsNorm {
    pub fn new(config: &NormConfig, weight: Rc<Weight>) -> Self {
        let own_gain = ((config.offset, config.scale) != (0.0, 1.0)).then(|| weight.tensor.empty_like());
        Self { config: config.clone(), weight, own_gain }
    }

    pub fn refresh(&self) {
        if let Some(gain) = &self.own_gain {
            gain.shallow_clone().copy_(&((&self.weight.tensor + self.config.offset) * self.config.scale));
        }
    }

    pub fn gain(&self) -> &Tensor {
        self.own_gain.as_ref().unwrap_or(&self.weight.tensor)
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.weight.kernels.rms_norm(x, self.gain(), self.config.epsilon)
    }

    /// Returns the gradient w.r.t. `x`.
    pub fn backward(&self, x: &Tensor, grad_output: &Tensor, gradients: &mut Gradients) -> Tensor {
        let (Weight { index, kernels, .. }, NormConfig { epsilon, scale, .. }) = (&*self.weight, &self.config);
        let (grad_x, grad_gain) = kernels.rms_norm_backward([x, self.gain()], *epsilon, grad_output, index.is_some());
        self.weight
            .emit_gradient(gradients, || Gradient::Dense(super::scaled(grad_gain.expect("was asked for"), *scale)));
        grad_x
    }
}
