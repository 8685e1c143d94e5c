//! A tensor of weights, and the gradients that a backward pass gives for it.

use tch::Tensor;

use crate::torch::kernels::{Int8Matrix, Kernels};

/// Takes a gradient of the parameter with this number.
pub type Gradients<'a> = dyn FnMut(usize, Gradient) + 'a;

pub enum Gradient<'a> {
    Dense(Tensor),
    /// `leftᵀ · right`, not yet multiplied, so that it can be added to a sum as it is made.
    Product(&'static dyn Kernels, [&'a Tensor; 2]),
}

impl Gradient<'_> {
    pub fn dense(self) -> Tensor {
        match self {
            Self::Dense(dense) => dense,
            Self::Product(_, [left, right]) => left.tr().mm(right),
        }
    }

    /// `sum` has as many values, in single precision.
    pub fn add_to(self, sum: &Tensor) {
        match self {
            Self::Product(kernels, [left, right]) => {
                let mut sum = sum.view([-1, right.size()[1]]);
                match left.kind() == sum.kind() {
                    true => _ = sum.addmm_(&left.tr(), right),
                    false => kernels.addmm_bf16(&sum, [left, right]),
                }
            }
            Self::Dense(dense) => _ = sum.view(-1).g_add_(&dense.view(-1)),
        }
    }
}

pub struct Weight {
    /// Empty if it is quantized, which only a frozen model's projections are.
    pub tensor: Tensor,
    /// What then stands for it: runs of its rows, such as each expert's.
    pub quantized: Vec<Int8Matrix>,
    /// Its place among the model's parameters. Absent if training leaves it as it is.
    pub index: Option<usize>,
    pub kernels: &'static dyn Kernels,
}

impl Weight {
    /// `x · weightᵀ`
    pub fn linear(&self, x: &Tensor) -> Tensor {
        match &self.quantized[..] {
            [] => self.kernels.linear(x, &self.tensor),
            [whole] => whole.linear(x),
            parts => Tensor::cat(&Vec::from_iter(parts.iter().map(|part| part.linear(x))), 1),
        }
    }

    pub fn linear_with_bias(&self, x: &Tensor, bias: &Tensor) -> Tensor {
        if self.quantized.is_empty() {
            self.kernels.linear_with_bias(x, &self.tensor, bias)
        } else {
            self.linear(x).g_add_(bias)
        }
    }

    /// [`Self::linear`] with one of the `count` matrices that it stacks.
    pub fn linear_of_expert(&self, x: &Tensor, expert: i64, count: i64) -> Tensor {
        match self.quantized.get(expert as usize) {
            Some(matrix) => matrix.linear(x),
            None => self.kernels.linear(x, &self.tensor.view([count, -1, x.size()[1]]).get(expert)),
        }
    }

    pub(super) fn emit_gradient<'a>(&self, gradients: &mut Gradients, gradient: impl FnOnce() -> Gradient<'a>) {
        if let Some(index) = self.index {
            gradients(index, gradient());
        }
    }
}
