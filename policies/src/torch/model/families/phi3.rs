//! Phi-3 and Phi-4: Llama with its projections stored fused, and sometimes a sliding window, partial RoPE or LongRoPE.

use anyhow::Result;
use serde_json::{Value as Json, json};

use super::{Config, HfConfig};
use crate::torch::model::blocks::{AttentionConfig, DenseConfig, LinearConfig};

pub fn phi3(json: &Json) -> Result<Config> {
    let hf = HfConfig::new(json, json!({ "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096 }))?;
    hf.decoder(|layer| {
        let fused = |module, parts: &LinearConfig| layer.linear(&[(module, parts.output())], parts.input, false);
        let (attention, mlp) = (layer.attention(hf.partial_rope()?), layer.swiglu()?);
        let qkv_proj = fused("self_attn.qkv_proj", &attention.qkv_proj);
        let attention = AttentionConfig { qkv_proj, sliding_window: layer.sliding_window(true)?, ..attention };
        Ok(layer.pre_norm(attention, DenseConfig { gate_up_proj: fused("mlp.gate_up_proj", &mlp.gate_up_proj), ..mlp }))
    })
}
