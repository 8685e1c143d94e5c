//! One layer of the decoder, forward and backward.

use anyhow::Result;
use tch::Tensor;

use super::{
    Config, Gradients, Heads, Rotation,
    loader::Loader,
    operators::{Adapter, Linear, Norm},
};
use crate::torch::kernels::{Attention, Kernels};

/// What the backward pass needs and can't cheaply find again, each with a row for each token: the layer's input, its
/// projections to queries, keys and values, attention's output and log-sums, the input of the MLP, and its projections.
pub type Activations = [Tensor; 6];

pub struct Layer {
    attention_norm: Norm,
    qkv: Linear,
    heads: Heads,
    output: Linear,
    mlp_norm: Norm,
    gate_up: Linear,
    down: Linear,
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
        let qk_norms =
            if qk_norm { Some([head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?]) } else { None };
        Ok(Self {
            heads: Heads::new([heads, kv_heads, kv_heads], qk_norms),
            qkv: loader.linear(&qkv, width, qkv_bias)?,
            output: loader.linear(&[(name("self_attn.o_proj"), width)], heads * head_width, output_bias)?,
            mlp_norm: loader.norm(&name("post_attention_layernorm"), width)?,
            gate_up: loader.linear(&gate_up, width, mlp_bias)?,
            down: loader.linear(&[(name("mlp.down_proj"), width)], mlp_width, mlp_bias)?,
            kernels: attention_norm.weight.kernels,
            attention_norm,
        })
    }

    pub fn refresh(&self) {
        self.heads.refresh();
        let linears = [&self.qkv, &self.output, &self.gate_up, &self.down];
        linears.into_iter().flat_map(|linear| &linear.adapter).for_each(Adapter::refresh);
    }

    /// All of the forward pass but [`Self::finish`]. `attend` takes the projections to attention's output and log-sums.
    pub fn begin(&self, input: &Tensor, attend: impl FnOnce(&Heads, &Tensor) -> [Tensor; 2]) -> Activations {
        let projected = self.qkv.forward(&self.attention_norm.forward(input));
        let [attended, log_sums] = attend(&self.heads, &projected);
        let mut middle = self.output.forward(&attended.flatten(1, 2));
        middle += input;
        let gate_up = self.gate_up.forward(&self.mlp_norm.forward(&middle));
        [input.shallow_clone(), projected, attended, log_sums, middle, gate_up]
    }

    pub fn finish(&self, [.., middle, gate_up]: &Activations) -> Tensor {
        let mut output = self.down.forward(&self.kernels.gate(gate_up));
        output += middle;
        output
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
        let qkv = self.heads.forward(&projected, rotation);
        let by_heads = attention.back(qkv.each_ref(), [&attended, &log_sums], &by_attended);
        let by_projected = self.heads.back(&projected, rotation, by_heads, gradients);
        let by_normed = self.qkv.back(&self.attention_norm.forward(&input), &by_projected, gradients);
        by_middle += self.attention_norm.back(&input, &by_normed, gradients);
        by_middle
    }
}
