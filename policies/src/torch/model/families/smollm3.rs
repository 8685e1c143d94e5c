//! SmolLM3: Llama, but every fourth layer has no position embedding (NoPE).

use anyhow::Result;
use serde_json::{Value as Json, json};

use super::{Config, HfConfig};
use crate::torch::model::blocks::AttentionConfig;

pub fn smollm3(json: &Json) -> Result<Config> {
    let defaults = json!({ "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true, "num_key_value_heads": 4 });
    let hf = HfConfig::new(json, defaults)?;
    hf.decoder(|layer| {
        // Despite its name, a 1 in this list means that the layer has RoPE.
        let has_rope = match hf.json["no_rope_layers"][layer.index].as_i64() {
            Some(listed) => listed != 0,
            None => (layer.index as i64 + 1) % hf.size("no_rope_layer_interval")? != 0,
        };
        let sliding_window = layer.sliding_window(hf.is_set("use_sliding_window") && !has_rope)?;
        let attention = layer.attention(hf.rope()?);
        let attention = AttentionConfig { rope: attention.rope.filter(|_| has_rope), sliding_window, ..attention };
        Ok(layer.pre_norm(attention, layer.swiglu()?))
    })
}
