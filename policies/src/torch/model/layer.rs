//! One layer of the decoder, forward and backward.

use anyhow::Result;
use tch::Tensor;

use super::{
    Config, Gradient, Gradients, Rotation,
    loader::Loader,
    operators::{Linear, Norm},
};
use crate::torch::kernels::{Attention, Heads, Kernels};

/// Queries, keys and values, each `[tokens, heads, head_width]`.
pub type Qkv<'a> = [&'a Tensor; 3];

/// What the backward pass needs and can't cheaply find again, each with a row for each token: the layer's input, its
/// projections to queries, keys and values, attention's output and log-sums, the input of the MLP, and its projections.
pub type Activations = [Tensor; 6];

pub struct Layer {
    attention_norm: Norm,
    qkv: Linear,
    qk_norms: Option<[Norm; 2]>,
    output: Linear,
    mlp_norm: Norm,
    gate_up: Linear,
    down: Linear,
    /// Of queries, and of keys or values.
    heads: [i64; 2],
    kernels: &'static dyn Kernels,
}

impl Layer {
    pub fn load(loader: &mut Loader, layer: i64) -> Result<Self> {
        let Config { width, mlp_width, heads, kv_heads, head_width, qkv_bias, output_bias, mlp_bias, qk_norm, .. } =
            *loader.config;
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let qkv = [("q", heads), ("k", kv_heads), ("v", kv_heads)];
        let qkv = qkv.map(|(part, heads)| (name(&format!("self_attn.{part}_proj")), heads * head_width));
        let gate_up = ["mlp.gate_proj", "mlp.up_proj"].map(|part| (name(part), mlp_width));
        let attention_norm = loader.norm(&name("input_layernorm"), width)?;
        let mut head_norm = |part| loader.norm(&name(part), head_width);
        Ok(Self {
            qk_norms: if qk_norm {
                Some([head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?])
            } else {
                None
            },
            qkv: loader.linear(&qkv, width, qkv_bias)?,
            output: loader.linear(&[(name("self_attn.o_proj"), width)], heads * head_width, output_bias)?,
            mlp_norm: loader.norm(&name("post_attention_layernorm"), width)?,
            gate_up: loader.linear(&gate_up, width, mlp_bias)?,
            down: loader.linear(&[(name("mlp.down_proj"), width)], mlp_width, mlp_bias)?,
            heads: [heads, kv_heads],
            kernels: attention_norm.weight.kernels,
            attention_norm,
        })
    }

    /// All of the forward pass but [`Self::finish`]. The layer's input is `residual` plus `delta`.
    pub fn begin(
        &self,
        residual: &Tensor,
        delta: Option<Tensor>,
        rotation: &Rotation,
        attend: impl FnOnce(&Heads) -> [Tensor; 2],
    ) -> Activations {
        let [input, normed] = match delta {
            Some(delta) => self.attention_norm.of_sum(residual, delta),
            None => [residual.shallow_clone(), self.attention_norm.forward(residual)],
        };
        let projected = self.qkv.forward(&normed);
        let [attended, log_sums] = attend(&self.heads(&projected, rotation));
        let [middle, normed] = self.mlp_norm.of_sum(&input, self.output.forward(&attended.flatten(1, 2)));
        [input, projected, attended, log_sums, middle, self.gate_up.forward(&normed)]
    }

    /// The residual stream, and what the MLP adds to it. Their sum is the layer's output.
    pub fn finish(&self, [.., middle, gate_up]: &Activations) -> (Tensor, Tensor) {
        (middle.shallow_clone(), self.down.forward(&self.kernels.gate(gate_up)))
    }

    /// From the gradient by the layer's output to that by its input.
    pub fn back(
        &self,
        [input, projected, attended, log_sums, middle, gate_up]: Activations,
        (rotation, attention): (&Rotation, &dyn Attention),
        upstream: &Tensor,
        gradients: &mut Gradients,
    ) -> Tensor {
        let by_gated = self.down.back(&self.kernels.gate(&gate_up), upstream, gradients);
        let by_gate_up = self.kernels.gate_back(&gate_up, &by_gated);
        let by_normed = self.gate_up.back(&self.mlp_norm.forward(&middle), &by_gate_up, gradients);
        drop((gate_up, by_gated, by_gate_up));
        let mut by_middle = self.mlp_norm.back(&middle, &by_normed, gradients);
        by_middle += upstream;

        let by_attended = self.output.back(&attended.flatten(1, 2), &by_middle, gradients).view_as(&attended);
        let heads = self.heads(&projected, rotation);
        let by_heads = attention.back(heads.qkv(self.kernels).each_ref(), [&attended, &log_sums], &by_attended);
        let trained_norms = self.qk_norms.as_ref().filter(|[norm, _]| norm.weight.number.is_some());
        let (by_projected, by_norms) = self.kernels.rotate_back(&heads, by_heads, trained_norms.is_some());
        for (norm, by_weight) in trained_norms.into_iter().flatten().zip(by_norms.into_iter().flatten()) {
            norm.weight.note(gradients, || Gradient::Whole(by_weight));
        }
        let by_normed = self.qkv.back(&self.attention_norm.forward(&input), &by_projected, gradients);
        by_middle += self.attention_norm.back(&input, &by_normed, gradients);
        by_middle
    }

    fn heads<'a>(&'a self, projected: &'a Tensor, rotation: &'a Rotation) -> Heads<'a> {
        Heads {
            projected,
            counts: self.heads,
            norms: self.qk_norms.as_ref().map(|norms| norms.each_ref().map(|norm| &norm.weight.tensor)),
            epsilon: self.attention_norm.epsilon,
            cos: &rotation.cos,
            signed_sin: &rotation.signed_sin,
        }
    }
}
