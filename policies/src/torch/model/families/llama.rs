//! Llama: pre-norm layers of grouped-query attention with RoPE, and SwiGLU. Mistral adds a sliding window.

use anyhow::Result;
use serde_json::{Value as Json, json};

use super::{Config, HfConfig};
use crate::torch::model::blocks::AttentionConfig;

pub fn llama(json: &Json) -> Result<Config> {
    let hf = HfConfig::new(json, json!({}))?;
    hf.decoder(|layer| Ok(layer.pre_norm(layer.attention(hf.rope()?), layer.swiglu()?)))
}

pub fn mistral(json: &Json) -> Result<Config> {
    let hf = HfConfig::new(json, json!({ "sliding_window": 4096, "num_key_value_heads": 8 }))?;
    hf.decoder(|layer| {
        let attention = AttentionConfig { sliding_window: layer.sliding_window(true)?, ..layer.attention(hf.rope()?) };
        Ok(layer.pre_norm(attention, layer.swiglu()?))
    })
}
