//! The pieces of a layer that have weights, forward and backward.

use std::rc::Rc;

use tch::Tensor;

use crate::torch::kernels::Kernels;

/// Takes a gradient of the parameter with this number.
pub type Gradients<'a> = dyn FnMut(usize, Gradient) + 'a;

pub enum Gradient<'a> {
    Whole(Tensor),
    /// `leftᵀ · right`, not yet multiplied, so that it can be added to a sum as it is made.
    Product(&'static dyn Kernels, [&'a Tensor; 2]),
}

impl Gradient<'_> {
    pub fn whole(self) -> Tensor {
        match self {
            Self::Whole(whole) => whole,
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
                    false => kernels.add_bf16_product(&sum, [left, right]),
                }
            }
            Self::Whole(whole) => _ = sum.view(-1).g_add_(&whole.view(-1)),
        }
    }
}

pub struct Weight {
    pub tensor: Tensor,
    /// Its place among the model's parameters. Absent if training leaves it as it is.
    pub number: Option<usize>,
    pub kernels: &'static dyn Kernels,
}

impl Weight {
    /// `x · weightᵀ`
    pub fn linear(&self, x: &Tensor) -> Tensor {
        self.kernels.linear(x, &self.tensor)
    }

    fn note<'a>(&self, gradients: &mut Gradients, gradient: impl FnOnce() -> Gradient<'a>) {
        if let Some(number) = self.number {
            gradients(number, gradient());
        }
    }
}

pub struct Norm {
    pub weight: Rc<Weight>,
    pub epsilon: f64,
}

impl Norm {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.weight.kernels.norm(x, &self.weight.tensor, self.epsilon)
    }

    /// Returns the gradient by `x`.
    pub fn back(&self, x: &Tensor, upstream: &Tensor, gradients: &mut Gradients) -> Tensor {
        let Weight { tensor, number, kernels } = &*self.weight;
        let (by_x, by_weight) = kernels.norm_back([x, tensor], self.epsilon, upstream, number.is_some());
        self.weight.note(gradients, || Gradient::Whole(by_weight.expect("was asked for")));
        by_x
    }
}

/// Projections of one input, fused into one product.
pub struct Linear {
    pub weight: Rc<Weight>,
    pub bias: Option<Rc<Weight>>,
    pub adapter: Option<Adapter>,
}

/// LoRA. Each of the projections has its own rows of `a` and of `b`, and adds `scale · x · aᵀ · bᵀ`.
pub struct Adapter {
    a: Rc<Weight>,
    b: Rc<Weight>,
    widths: Vec<i64>,
    scale: f64,
    /// `scale · b`, with each projection's rows in columns of their own, so that one product serves them all.
    block_diagonal: Tensor,
}

impl Adapter {
    pub fn new([a, b]: [Rc<Weight>; 2], widths: Vec<i64>, scale: f64) -> Self {
        let block_diagonal =
            b.tensor.new_zeros([b.tensor.size()[0], a.tensor.size()[0]], (b.tensor.kind(), b.tensor.device()));
        Self { a, b, widths, scale, block_diagonal }
    }

    /// Copies `b` to its blocks.
    pub fn refresh(&self) {
        let scaled = (&self.b.tensor * self.scale).split_with_sizes(&self.widths, 0);
        self.blocks(&self.block_diagonal).into_iter().zip(scaled).for_each(|(mut block, rows)| block.copy_(&rows));
    }

    /// Views of the blocks of a matrix like `block_diagonal`.
    fn blocks(&self, matrix: &Tensor) -> Vec<Tensor> {
        let rank = self.b.tensor.size()[1];
        matrix
            .split_with_sizes(&self.widths, 0)
            .iter()
            .zip(0..)
            .map(|(rows, n)| rows.narrow(1, n * rank, rank))
            .collect()
    }
}

impl Linear {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut output = match &self.bias {
            Some(bias) => self.weight.kernels.affine(x, &self.weight.tensor, &bias.tensor),
            None => self.weight.linear(x),
        };
        if let Some(adapter) = &self.adapter {
            _ = output.addmm_(&adapter.a.linear(x), &adapter.block_diagonal.tr());
        }
        output
    }

    /// Returns the gradient by `x`.
    pub fn back(&self, x: &Tensor, upstream: &Tensor, gradients: &mut Gradients) -> Tensor {
        self.weight.note(gradients, || Gradient::Product(self.weight.kernels, [upstream, x]));
        if let Some(bias) = &self.bias {
            bias.note(gradients, || Gradient::Whole(upstream.sum_dim_intlist(0, false, None)));
        }
        let mut by_x = upstream.mm(&self.weight.tensor);
        if let Some(adapter) = &self.adapter {
            let by_narrow = upstream.mm(&adapter.block_diagonal);
            adapter.a.note(gradients, || Gradient::Product(self.weight.kernels, [&by_narrow, x]));
            let by_blocks = || adapter.blocks(&upstream.tr().mm(&adapter.a.linear(x)));
            adapter.b.note(gradients, || Gradient::Whole(Tensor::cat(&by_blocks(), 0) * adapter.scale));
            _ = by_x.addmm_(&by_narrow, &adapter.a.tensor);
        }
        by_x
    }
}
