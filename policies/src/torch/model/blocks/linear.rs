//! Linear layers with their LoRA adapters, forward and backward.

use std::{ops::Range, rc::Rc};

use tch::Tensor;

use super::{Cost, Gradient, Gradients, Weight};
use crate::torch::model::TensorSpecs;

#[derive(Clone)]
pub struct LinearConfig {
    /// Each projection's module and output size.
    pub outputs: Vec<(String, i64)>,
    pub input: i64,
    pub has_bias: bool,
    /// Whether new LoRA adapters go on it.
    pub is_adapted: bool,
}

impl LinearConfig {
    pub fn weights(&self) -> TensorSpecs {
        self.outputs.iter().map(|(name, output)| (format!("{name}.weight"), vec![*output, self.input])).collect()
    }

    pub fn biases(&self) -> Option<TensorSpecs> {
        self.has_bias
            .then(|| self.outputs.iter().map(|(name, output)| (format!("{name}.bias"), vec![*output])).collect())
    }

    pub fn output(&self) -> i64 {
        self.outputs.iter().map(|(_, size)| size).sum()
    }

    pub fn cost(&self) -> Cost {
        let adapters = if self.is_adapted { self.input * self.outputs.len() as i64 + self.output() } else { 0 };
        Cost { parameters: (self.input * self.output()) as usize, adapters: adapters as usize, ..Cost::default() }
    }
}

/// Projections of one input, fused into one matmul.
pub struct Linear {
    pub input: i64,
    pub weight: Rc<Weight>,
    pub bias: Option<Rc<Weight>>,
    pub adapter: Option<LoraAdapter>,
}

/// LoRA. Each adapted projection has its own rows of `a` and of `b`, and adds `scale · x · aᵀ · bᵀ`.
pub struct LoraAdapter {
    a: Rc<Weight>,
    b: Rc<Weight>,
    /// Of the fused output, the columns of each adapted projection.
    columns: Vec<Range<i64>>,
    scale: f64,
    /// `scale · b`, with each projection's rows in columns of their own, so that one matmul serves them all.
    block_diagonal: Tensor,
}

impl LoraAdapter {
    pub fn new([a, b]: [Rc<Weight>; 2], columns: Vec<Range<i64>>, output: i64, scale: f64) -> Self {
        let block_diagonal = b.tensor.new_zeros([output, a.tensor.size()[0]], (b.tensor.kind(), b.tensor.device()));
        Self { a, b, columns, scale, block_diagonal }
    }

    /// Copies `b` to its blocks.
    fn refresh(&self) {
        let sizes = Vec::from_iter(self.columns.iter().map(|columns| columns.end - columns.start));
        let scaled = (&self.b.tensor * self.scale).split_with_sizes(sizes, 0);
        self.blocks(&self.block_diagonal).into_iter().zip(scaled).for_each(|(mut block, rows)| block.copy_(&rows));
    }

    /// Views of the blocks of a matrix like `block_diagonal`.
    fn blocks(&self, matrix: &Tensor) -> Vec<Tensor> {
        let rank = self.b.tensor.size()[1];
        let block = |(rows, n): (&Range<i64>, i64)| matrix.slice(0, rows.start, rows.end, 1).narrow(1, n * rank, rank);
        self.columns.iter().zip(0..).map(block).collect()
    }
}

impl Linear {
    pub fn refresh(&self) {
        self.adapter.iter().for_each(LoraAdapter::refresh);
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut output = match &self.bias {
            Some(bias) => self.weight.linear_with_bias(x, &bias.tensor),
            None => self.weight.linear(x),
        };
        if let Some(adapter) = &self.adapter {
            _ = output.addmm_(&adapter.a.linear(x), &adapter.block_diagonal.tr());
        }
        output
    }

    /// The output's columns from `first` on, where it was split when it was loaded.
    pub fn forward_from(&self, x: &Tensor, first: i64) -> Tensor {
        let rest = |all: &Tensor| all.slice(0, first, None, 1);
        let mut output = match self.weight.quantized.last() {
            Some(matrix) => matrix.linear(x),
            None => self.weight.kernels.linear(x, &rest(&self.weight.tensor)),
        };
        self.bias.iter().for_each(|bias| _ = output.g_add_(&rest(&bias.tensor)));
        self.adapter
            .iter()
            .for_each(|adapter| _ = output.addmm_(&adapter.a.linear(x), &rest(&adapter.block_diagonal).tr()));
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
