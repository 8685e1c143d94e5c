//! The pieces of a layer that have weights, forward and backward.

use std::rc::Rc;

use tch::Tensor;

use crate::torch::{binding::operators::add_products, kernels::Kernels};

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
            Self::Product(kernels, factors) => kernels.add_product(&sum.view([-1, factors[1].size()[1]]), factors),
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

    pub fn note<'a>(&self, gradients: &mut Gradients, gradient: impl FnOnce() -> Gradient<'a>) {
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

    /// The sum, which takes the place of `delta`, and its norm.
    pub fn of_sum(&self, x: &Tensor, mut delta: Tensor) -> [Tensor; 2] {
        let normed = self.weight.kernels.add_and_norm(&mut delta, x, &self.weight.tensor, self.epsilon);
        [delta, normed]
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
    pub a: Rc<Weight>,
    pub b: Rc<Weight>,
    pub widths: Vec<i64>,
    pub scale: f64,
}

impl Adapter {
    /// Neighbouring projections of one width make one batched product.
    fn add_to(&self, output: &Tensor, x: &Tensor) {
        let (narrow, rank) = (self.a.linear(x), self.b.tensor.size()[1]);
        let (mut first, mut column) = (0, 0);
        for alike in self.widths.chunk_by(|a, b| a == b) {
            let (count, width) = (alike.len() as i64, alike[0]);
            let each = |all: &Tensor, start, width| {
                all.narrow(1, start, count * width).unflatten(1, [count, width]).transpose(0, 1)
            };
            let b = each(&self.b.tensor.tr(), column, width);
            add_products(&each(output, column, width), &each(&narrow, first * rank, rank), &b, self.scale);
            (first, column) = (first + count, column + count * width);
        }
    }

    /// For each projection, `scale · x · aᵀ` and its rows of `b`.
    fn factors(&self, x: &Tensor) -> impl Iterator<Item = (Tensor, Tensor)> + use<> {
        let narrow = (self.a.linear(x) * self.scale).chunk(self.widths.len() as i64, 1);
        narrow.into_iter().zip(self.b.tensor.split_with_sizes(&self.widths, 0))
    }
}

impl Linear {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut output = self.weight.linear(x);
        self.bias.iter().for_each(|bias| output += &bias.tensor);
        self.adapter.iter().for_each(|adapter| adapter.add_to(&output, x));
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
            let each = upstream.split_with_sizes(&adapter.widths, 1).into_iter().zip(adapter.factors(x));
            let (by_narrow, by_b): (Vec<_>, Vec<_>) =
                each.map(|(upstream, (narrow, b))| (upstream.mm(&b), upstream.tr().mm(&narrow))).unzip();
            let by_narrow = Tensor::cat(&by_narrow, 1) * adapter.scale;
            adapter.a.note(gradients, || Gradient::Product(self.weight.kernels, [&by_narrow, x]));
            adapter.b.note(gradients, || Gradient::Whole(Tensor::cat(&by_b, 0)));
            _ = by_x.addmm_(&by_narrow, &adapter.a.tensor);
        }
        by_x
    }
}
