//! OLMo 2: norms come after each block, and QK-norm is over all heads together. In OLMo 3, three layers in four slide.

use anyhow::Result;
use serde_json::{Value as Json, json};

use super::{Config, HfConfig, HfLayer};
use crate::torch::model::blocks::{AttentionConfig, LayerConfig, Residual, Rope};

pub fn olmo2(json: &Json) -> Result<Config> {
    let hf = HfConfig::new(json, json!({ "rms_norm_eps": 1e-5 }))?;
    hf.decoder(|layer| post_norm(layer, hf.rope()?, None))
}

pub fn olmo3(json: &Json) -> Result<Config> {
    let hf = HfConfig::new(json, json!({ "rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096 }))?;
    hf.decoder(|layer| {
        let window = layer.sliding_window((layer.index + 1) % 4 != 0)?;
        post_norm(layer, layer.local_or_global_rope(window.is_some(), "rope_theta")?, window)
    })
}

fn post_norm(layer: HfLayer, rope: Rope, sliding_window: Option<usize>) -> Result<LayerConfig> {
    let qk_norms = Some(layer.qk_norms([layer.hf.heads, layer.hf.kv_heads].map(|heads| heads * layer.hf.head_dim)));
    let attention = AttentionConfig { qk_norms, sliding_window, ..layer.attention(rope) };
    Ok(LayerConfig {
        attention: Residual::post_norm(attention, layer.norm("post_attention_layernorm")),
        mlp: Residual::post_norm(layer.swiglu()?.into(), layer.norm("post_feedforward_layernorm")),
    })
}
