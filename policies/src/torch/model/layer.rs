//! One decoder layer, forward and backward: RMSNorm, grouped-query attention (GQA), RMSNorm and a SwiGLU MLP.

use anyhow::Result;
use tch::Tensor;

use super::{
    Config, Gradients, Heads, Rotation,
    loader::Loader,
    operators::{Linear, LoraAdapter, RmsNorm},
};
use crate::torch::kernels::{Attention, Kernels};

/// What the backward pass needs and can't cheaply recompute. Each has a row for each token.
pub struct Activations {
    pub input: Tensor,
    /// The output of `qkv_proj`, before QK-norm and RoPE.
    pub qkv: Tensor,
    pub attn_output: Tensor,
    /// The log-sum-exp of each head's attention scores.
    pub lse: Tensor,
    /// The residual stream between attention and the MLP.
    pub residual: Tensor,
    /// The output of `gate_up_proj`, before SwiGLU.
    pub gate_up: Tensor,
}

pub struct Layer {
    input_layernorm: RmsNorm,
    qkv_proj: Linear,
    heads: Heads,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    gate_up_proj: Linear,
    down_proj: Linear,
    kernels: &'static dyn Kernels,
}

impl Layer {
    pub fn load(loader: &mut Loader, layer: i64) -> Result<Self> {
        let Config { hidden_size, intermediate_size, head_dim, qkv_bias, o_proj_bias, mlp_bias, qk_norm, .. } =
            *loader.config;
        let (heads, kv_heads) = (loader.config.num_attention_heads, loader.config.num_key_value_heads);
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let qkv = [("q", heads), ("k", kv_heads), ("v", kv_heads)];
        let qkv = qkv.map(|(module, heads)| (name(&format!("self_attn.{module}_proj")), heads * head_dim));
        let gate_up = ["mlp.gate_proj", "mlp.up_proj"].map(|module| (name(module), intermediate_size));
        let input_layernorm = loader.norm(&name("input_layernorm"), hidden_size)?;
        let mut head_norm = |module| loader.norm(&name(module), head_dim);
        let qk_norms =
            if qk_norm { Some([head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?]) } else { None };
        Ok(Self {
            heads: Heads::new([heads, kv_heads, kv_heads], qk_norms),
            qkv_proj: loader.linear(&qkv, hidden_size, qkv_bias)?,
            o_proj: loader.linear(&[(name("self_attn.o_proj"), hidden_size)], heads * head_dim, o_proj_bias)?,
            post_attention_layernorm: loader.norm(&name("post_attention_layernorm"), hidden_size)?,
            gate_up_proj: loader.linear(&gate_up, hidden_size, mlp_bias)?,
            down_proj: loader.linear(&[(name("mlp.down_proj"), hidden_size)], intermediate_size, mlp_bias)?,
            kernels: input_layernorm.weight.kernels,
            input_layernorm,
        })
    }

    pub fn refresh(&self) {
        self.heads.refresh();
        let linears = [&self.qkv_proj, &self.o_proj, &self.gate_up_proj, &self.down_proj];
        linears.into_iter().flat_map(|linear| &linear.adapter).for_each(LoraAdapter::refresh);
    }

    /// As much of the forward pass as gradient checkpointing must recompute. `attend` takes the output of `qkv_proj`
    /// to attention's output and LSE.
    pub fn forward_until_down_proj(
        &self,
        input: &Tensor,
        attend: impl FnOnce(&Heads, &Tensor) -> [Tensor; 2],
    ) -> Activations {
        let qkv = self.qkv_proj.forward(&self.input_layernorm.forward(input));
        let [attn_output, lse] = attend(&self.heads, &qkv);
        let mut residual = self.o_proj.forward(&attn_output.flatten(1, 2));
        residual += input;
        let gate_up = self.gate_up_proj.forward(&self.post_attention_layernorm.forward(&residual));
        Activations { input: input.shallow_clone(), qkv, attn_output, lse, residual, gate_up }
    }

    /// The rest of the forward pass.
    pub fn forward_down_proj(&self, Activations { residual, gate_up, .. }: &Activations) -> Tensor {
        let mut output = self.down_proj.forward(&self.kernels.swiglu(gate_up));
        output += residual;
        output
    }

    /// From the gradient w.r.t. the layer's output to that w.r.t. its input.
    pub fn backward(
        &self,
        Activations { input, qkv, attn_output, lse, residual, gate_up }: Activations,
        (rotation, attention): (&Rotation, &dyn Attention),
        grad_output: &Tensor,
        gradients: &mut Gradients,
    ) -> Tensor {
        let grad_gated = self.down_proj.backward(&self.kernels.swiglu(&gate_up), grad_output, gradients);
        let grad_gate_up = self.kernels.swiglu_backward(&gate_up, &grad_gated);
        let grad_normed =
            self.gate_up_proj.backward(&self.post_attention_layernorm.forward(&residual), &grad_gate_up, gradients);
        drop((gate_up, grad_gated, grad_gate_up));
        let mut grad_residual = self.post_attention_layernorm.backward(&residual, &grad_normed, gradients);
        grad_residual += grad_output;

        let grad_attn_output =
            self.o_proj.backward(&attn_output.flatten(1, 2), &grad_residual, gradients).view_as(&attn_output);
        let heads = self.heads.forward(&qkv, rotation);
        let grad_heads = attention.backward(heads.each_ref(), [&attn_output, &lse], &grad_attn_output);
        let grad_qkv = self.heads.backward(&qkv, rotation, grad_heads, gradients);
        let grad_normed = self.qkv_proj.backward(&self.input_layernorm.forward(&input), &grad_qkv, gradients);
        grad_residual += self.input_layernorm.backward(&input, &grad_normed, gradients);
        grad_residual
    }
}
