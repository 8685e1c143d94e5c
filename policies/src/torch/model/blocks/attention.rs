//! Grouped-query attention (GQA): a layer's sizes, and what all the layers of one pass share.

use tch::Tensor;

use super::{Cost, Heads, LinearConfig, NormConfig, Rope, Rotation};
use crate::torch::kernels::Attention;

#[derive(Clone)]
pub struct AttentionConfig {
    pub num_attention_heads: i64,
    pub num_key_value_heads: i64,
    pub head_dim: i64,
    pub qkv_proj: LinearConfig,
    pub o_proj: LinearConfig,
    /// Of queries and of keys. Each is as wide as a head, or as all its heads together.
    pub qk_norms: Option<[NormConfig; 2]>,
    /// Absent in a layer with no position embedding (NoPE).
    pub rope: Option<Rope>,
    /// How many tokens a query sees, with itself. All before it, if absent.
    pub sliding_window: Option<usize>,
}

impl AttentionConfig {
    /// Scales its scores by this in place of `1/√head_dim`. Queries and keys each get a share as they are rotated.
    pub fn with_scale(self, scale: f64) -> Self {
        let share = (scale * (self.head_dim as f64).sqrt()).sqrt();
        Self { rope: Some(self.rope.expect("a family scales only what it rotates").times(share)), ..self }
    }

    pub fn cost(&self) -> Cost {
        let cached = (2 * self.num_key_value_heads * self.head_dim) as usize;
        self.qkv_proj.cost()
            + self.o_proj.cost()
            + Cost { cached, ..Cost::of_activations(self.qkv_proj.output() + self.o_proj.input) }
    }
}

/// A pass's rotations and attention masks: one for each of the model's kinds of RoPE, and for each of its windows.
pub struct PassAttention {
    pub rotations: Vec<Rotation>,
    pub masks: Vec<Box<dyn Attention>>,
}

impl PassAttention {
    /// Among the pass's own tokens, with no KV cache. It takes the output of `qkv_proj` to attention's output and LSE.
    pub fn attend(&self, heads: &Heads, projected: &Tensor) -> [Tensor; 2] {
        self.masks[heads.mask].forward(heads.forward(projected, &self.rotations).each_ref())
    }
}
