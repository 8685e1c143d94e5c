//! The modules that have weights, forward and backward: RMSNorm, and linear layers with their LoRA adapters.

use std::rc::Rc;

use tch::Tensor;

use crate::torch::kernels::Kernels;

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
    pub tensor: Tensor,
    /// Its place among the model's parameters. Absent if training leaves it as it is.
    pub index: Option<usize>,
    pub kernels: &'static dyn Kernels,
}

impl Weight {
    /// `x · weightᵀ`
    pub fn linear(&self, x: &Tensor) -> Tensor {
        self.kernels.linear(x, &self.tensor)
    }

    fn emit_gradient<'a>(&self, gradients: &mut Gradients, gradient: impl FnOnce() -> Gradient<'a>) {
        if let Some(index) = self.index {
            gradients(index, gradient());
        }
    }
}

pub struct RmsNorm {
    pub weight: Rc<Weight>,
    pub epsilon: f64,
}

impl RmsNorm {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.weight.kernels.rms_norm(x, &self.weight.tensor, self.epsilon)
    }

    /// Returns the gradient w.r.t. `x`.
    pub fn backward(&self, x: &Tensor, grad_output: &Tensor, gradients: &mut Gradients) -> Tensor {
        let Weight { tensor, index, kernels } = &*self.weight;
        let (grad_x, grad_weight) = kernels.rms_norm_backward([x, tensor], self.epsilon, grad_output, index.is_some());
        self.weight.emit_gradient(gradients, || Gradient::Dense(grad_weight.expect("was asked for")));
        grad_x
    }
}

/// Projections of one input, fused into one matmul.
pub struct Linear {
    pub weight: Rc<Weight>,
    pub bias: Option<Rc<Weight>>,
    pub adapter: Option<LoraAdapter>,
}

/// LoRA. Each of the projections has its own rows of `a` and of `b`, and adds `scale · x · aᵀ · bᵀ`.
pub struct LoraAdapter {
    a: Rc<Weight>,
    b: Rc<Weight>,
    out_features: Vec<i64>,
    scale: f64,
    /// `scale · b`, with each projection's rows in columns of their own, so that one matmul serves them all.
    block_diagonal: Tensor,
}

impl LoraAdapter {
    pub fn new([a, b]: [Rc<Weight>; 2], out_features: Vec<i64>, scale: f64) -> Self {
        let block_diagonal =
            b.tensor.new_zeros([b.tensor.size()[0], a.tensor.size()[0]], (b.tensor.kind(), b.tensor.device()));
        Self { a, b, out_features, scale, block_diagonal }
    }

    /// Copies `b` to its blocks.
    pub fn refresh(&self) {
        let scaled = (&self.b.tensor * self.scale).split_with_sizes(&self.out_features, 0);
        self.blocks(&self.block_diagonal).into_iter().zip(scaled).for_each(|(mut block, rows)| block.copy_(&rows));
    }

    /// Views of the blocks of a matrix like `block_diagonal`.
    fn blocks(&self, matrix: &Tensor) -> Vec<Tensor> {
        let rank = self.b.tensor.size()[1];
        matrix
            .split_with_sizes(&self.out_features, 0)
            .iter()
            .zip(0..)
            .map(|(rows, n)| rows.narrow(1, n * rank, rank))
            .collect()
    }
}

impl Linear {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut output = match &self.bias {
            Some(bias) => self.weight.kernels.linear_with_bias(x, &self.weight.tensor, &bias.tensor),
            None => self.weight.linear(x),
        };
        if let Some(adapter) = &self.adapter {
            _ = output.addmm_(&adapter.a.linear(x), &adapter.block_diagonal.tr());
        }
        output
    }

    /// Returns the gradient w.r.t. `x`.
    pub fn backward(&self, x: &Tensor, grad_output: &Tensor, gradients: &mut Gradients) -> Tensor {
        self.weight.emit_gradient(gradients, || Gradient::Product(self.weight.kernels, [grad_output, x]));
        if let Some(bias) = &self.bias {
            bias.emit_gradient(gradients, || Gradient::Dense(grad_output.sum_dim_intlist(0, false, None)));
        }
        let mut grad_x = grad_output.mm(&self.weight.tensor);
        if let Some(adapter) = &self.adapter {
            let grad_low_rank = grad_output.mm(&adapter.block_diagonal);
            adapter.a.emit_gradient(gradients, || Gradient::Product(self.weight.kernels, [&grad_low_rank, x]));
            let grad_blocks = || adapter.blocks(&grad_output.tr().mm(&adapter.a.linear(x)));
            adapter.b.emit_gradient(gradients, || Gradient::Dense(Tensor::cat(&grad_blocks(), 0) * adapter.scale));
            _ = grad_x.addmm_(&grad_low_rank, &adapter.a.tensor);
        }
        grad_x
    }
}
