//! The pieces of a layer that have weights, forward and backward.

use std::rc::Rc;

use tch::Tensor;

use crate::torch::kernels::Kernels;

/// Takes a gradient of the parameter with this number.
pub type Gradients<'a> = dyn FnMut(usize, Gradient) + 'a;

pub enum Gradient<'a> {
    Whole(Tensor),
    /// `leftᵀ · right`, not yet multiplied, so that it can be added to a sum as it is made.
    Product([&'a Tensor; 2]),
}

impl Gradient<'_> {
    pub fn whole(self) -> Tensor {
        match self {
            Self::Whole(whole) => whole,
            Self::Product([left, right]) => left.tr().mm(right),
        }
    }

    /// `sum` has as many values, in single precision.
    pub fn add_to(self, sum: &Tensor) {
        match self {
            Self::Product([left, right]) if left.kind() == sum.kind() => {
                _ = sum.view([-1, right.size()[1]]).addmm_(&left.tr(), right);
            }
            _ => _ = sum.view(-1).g_add_(&self.whole().view(-1)),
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
        let [by_x, by_weight] = self.weight.kernels.norm_back(x, &self.weight.tensor, self.epsilon, upstream);
        self.weight.note(gradients, || Gradient::Whole(by_weight));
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
        if let Some(adapter) = &self.adapter {
            for (mut own, (narrow, b)) in
                output.split_with_sizes(&adapter.widths, 1).into_iter().zip(adapter.factors(x))
            {
                _ = own.addmm_(&narrow, &b.tr());
            }
        }
        output
    }

    /// Returns the gradient by `x`.
    pub fn back(&self, x: &Tensor, upstream: &Tensor, gradients: &mut Gradients) -> Tensor {
        self.weight.note(gradients, || Gradient::Product([upstream, x]));
        if let Some(bias) = &self.bias {
            bias.note(gradients, || Gradient::Whole(upstream.sum_dim_intlist(0, false, None)));
        }
        let mut by_x = upstream.mm(&self.weight.tensor);
        if let Some(adapter) = &self.adapter {
            let each = upstream.split_with_sizes(&adapter.widths, 1).into_iter().zip(adapter.factors(x));
            let (by_narrow, by_b): (Vec<_>, Vec<_>) =
                each.map(|(upstream, (narrow, b))| (upstream.mm(&b), upstream.tr().mm(&narrow))).unzip();
            let by_narrow = Tensor::cat(&by_narrow, 1) * adapter.scale;
            adapter.a.note(gradients, || Gradient::Product([&by_narrow, x]));
            adapter.b.note(gradients, || Gradient::Whole(Tensor::cat(&by_b, 0)));
            _ = by_x.addmm_(&by_narrow, &adapter.a.tensor);
        }
        by_x
    }
}
