//! A mixture of experts (MoE), forward and backward: a router gives each token to its top-k of many SwiGLU MLPs.
//!
//! The routing is among the activations, so a backward pass follows the experts that its forward pass chose. It is read
//! on the host, so a GPU waits once a layer, and can't replay a CUDA graph.

use std::rc::Rc;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{Cost, Gradient, Gradients, Weight, mlp::MlpActivations};
use crate::torch::{
    kernels::indices,
    model::{TensorSpecs, loader::Loader},
};

#[derive(Clone)]
pub struct ExpertsConfig {
    pub num_experts: i64,
    pub top_k: i64,
    /// Whether the chosen experts' gates are scaled to sum to 1.
    pub norm_topk_prob: bool,
    pub hidden_size: i64,
    /// Of one expert.
    pub intermediate_size: i64,
    pub router: TensorSpecs,
    /// Each expert's in turn.
    pub gate_up_proj: TensorSpecs,
    pub down_proj: TensorSpecs,
}

impl ExpertsConfig {
    pub fn cost(&self) -> Cost {
        let parameters = (self.num_experts * self.hidden_size * (3 * self.intermediate_size + 1)) as usize;
        Cost { parameters, ..Cost::of_activations(2 * self.top_k * (self.intermediate_size + 1)) }
    }
}

pub struct Experts {
    config: ExpertsConfig,
    router: Rc<Weight>,
    gate_up_proj: Rc<Weight>,
    down_proj: Rc<Weight>,
}

/// The tokens that went to one expert, and their slots. Token `t` has the slots from `t · top_k`.
struct Routed {
    expert: i64,
    tokens: Tensor,
    slots: Tensor,
}

impl Experts {
    pub fn load(loader: &mut Loader, config: &ExpertsConfig) -> Result<Self> {
        let splits = |rows: i64| Vec::from_iter((1..config.num_experts).map(|expert| expert * rows));
        Ok(Self {
            router: loader.base(config.router.clone())?,
            gate_up_proj: loader.projection(config.gate_up_proj.clone(), &splits(2 * config.intermediate_size))?,
            down_proj: loader.projection(config.down_proj.clone(), &splits(config.hidden_size))?,
            config: config.clone(),
        })
    }

    pub fn forward_gate_up(&self, x: &Tensor) -> MlpActivations {
        let ExpertsConfig { top_k, intermediate_size, .. } = self.config;
        let logits = self.router.linear(x).to_kind(Kind::Float);
        let (top, chosen) = logits.topk(top_k, 1, true, true);
        let gates = match self.config.norm_topk_prob {
            true => top.softmax(1, None),
            false => logits.softmax(1, None).gather(1, &chosen, false),
        };
        let mut gate_up = Tensor::empty([x.size()[0] * top_k, 2 * intermediate_size], (x.kind(), x.device()));
        for Routed { expert, tokens, slots } in self.by_expert(&chosen) {
            let own = self.gate_up_proj.linear_of_expert(&x.index_select(0, &tokens), expert, self.config.num_experts);
            _ = gate_up.index_copy_(0, &slots, &own);
        }
        let routing = Tensor::cat(&[chosen.to_kind(Kind::Float), gates], 1);
        MlpActivations { gate_up: gate_up.view([x.size()[0], -1]), routing: Some(routing) }
    }

    pub fn forward_down(&self, saved: &MlpActivations) -> Tensor {
        let ([gate_up, chosen, gates], kernels) = (self.unpack(saved), self.router.kernels);
        let gated = kernels.swiglu(&gate_up).g_mul_(&gates.reshape([-1, 1]));
        let mut output = Tensor::zeros([chosen.size()[0], self.config.hidden_size], (Kind::Float, gated.device()));
        for Routed { expert, tokens, slots } in self.by_expert(&chosen) {
            let own = self.down_proj.linear_of_expert(&gated.index_select(0, &slots), expert, self.config.num_experts);
            _ = output.index_add_(0, &tokens, &own.to_kind(Kind::Float));
        }
        output.to_kind(gated.kind())
    }

    /// Returns the gradient w.r.t. `x`.
    pub fn backward(
        &self,
        x: &Tensor,
        saved: &MlpActivations,
        grad_output: &Tensor,
        gradients: &mut Gradients,
    ) -> Tensor {
        let ([gate_up, chosen, gates], kernels) = (self.unpack(saved), self.router.kernels);
        let [grad_gate_up_proj, grad_down_proj] =
            [&self.gate_up_proj, &self.down_proj].map(|weight| weight.index.map(|_| weight.tensor.zeros_like()));
        let (mut grad_x, slot_gates) = (Tensor::zeros(x.size(), (Kind::Float, x.device())), gates.reshape([-1, 1]));
        let mut grad_gates = slot_gates.zeros_like();
        for Routed { expert, tokens, slots } in self.by_expert(&chosen) {
            let [gate_up, gates] = [&gate_up, &slot_gates].map(|all| all.index_select(0, &slots));
            let (mut hidden, grad_output) = (kernels.swiglu(&gate_up), grad_output.index_select(0, &tokens));
            let mut grad_hidden = grad_output.mm(&self.down_of(&self.down_proj.tensor, expert));
            _ = grad_gates.index_copy_(0, &slots, &(&grad_hidden * &hidden).sum_dim_intlist(1, true, Kind::Float));
            let grad_gate_up = kernels.swiglu_backward(&gate_up, &grad_hidden.g_mul_(&gates));
            let grad_own = grad_gate_up.mm(&self.gate_up_of(&self.gate_up_proj.tensor, expert));
            _ = grad_x.index_add_(0, &tokens, &grad_own.to_kind(Kind::Float));
            if let (Some(of_gate_up), Some(of_down)) = (&grad_gate_up_proj, &grad_down_proj) {
                _ = self.gate_up_of(of_gate_up, expert).addmm_(&grad_gate_up.tr(), &x.index_select(0, &tokens));
                _ = self.down_of(of_down, expert).addmm_(&grad_output.tr(), &hidden.g_mul_(&gates));
            }
        }
        for (weight, gradient) in [(&self.gate_up_proj, grad_gate_up_proj), (&self.down_proj, grad_down_proj)] {
            weight.emit_gradient(gradients, || Gradient::Dense(gradient.expect("it is trained")));
        }

        // Back through the softmax, which was over the chosen experts or over all.
        let weighted = grad_gates.view_as(&gates) * &gates;
        let spread = |values: &Tensor| {
            Tensor::zeros([x.size()[0], self.config.num_experts], (Kind::Float, x.device()))
                .scatter_(1, &chosen, values)
        };
        let probabilities =
            if self.config.norm_topk_prob { spread(&gates) } else { self.router.linear(x).softmax(1, Kind::Float) };
        let grad_logits =
            (spread(&weighted) - probabilities * weighted.sum_dim_intlist(1, true, None)).to_kind(x.kind());
        self.router.emit_gradient(gradients, || Gradient::Product(kernels, [&grad_logits, x]));
        grad_x.to_kind(x.kind()).addmm_(&grad_logits, &self.router.tensor)
    }

    /// `gate_up` with a row for each slot, and each token's experts and gates.
    fn unpack(&self, MlpActivations { gate_up, routing }: &MlpActivations) -> [Tensor; 3] {
        let routing = routing.as_ref().expect("a mixture keeps its routing").chunk(2, 1);
        [
            gate_up.view([-1, 2 * self.config.intermediate_size]),
            routing[0].to_kind(Kind::Int64),
            routing[1].shallow_clone(),
        ]
    }

    /// Leaves out the experts that no token chose.
    fn by_expert(&self, chosen: &Tensor) -> Vec<Routed> {
        let experts = Vec::<i64>::try_from(chosen.reshape(-1)).expect("they are whole numbers");
        let mut slots = Vec::from_iter(0..experts.len());
        slots.sort_by_key(|&slot| experts[slot]);
        let tokens = indices(slots.iter().map(|slot| slot / self.config.top_k as usize), chosen.device());
        let (all_slots, mut start) = (indices(slots.iter().copied(), chosen.device()), 0);
        let routed = |own: &[usize]| {
            let [tokens, slots] = [&tokens, &all_slots].map(|all| all.narrow(0, start, own.len() as i64));
            start += own.len() as i64;
            Routed { expert: experts[own[0]], tokens, slots }
        };
        slots.chunk_by(|&a, &b| experts[a] == experts[b]).map(routed).collect()
    }

    fn gate_up_of(&self, all: &Tensor, expert: i64) -> Tensor {
        all.view([self.config.num_experts, -1, self.config.hidden_size]).get(expert)
    }

    fn down_of(&self, all: &Tensor, expert: i64) -> Tensor {
        all.view([self.config.num_experts, self.config.hidden_size, -1]).get(expert)
    }
}
