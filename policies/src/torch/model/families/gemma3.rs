//! Gemma 3's language model: five sliding layers to each global one, norms on both sides of each block whose gain is
//! `1 + weight`, QK-norm and GeGLU.

use anyhow::{Result, ensure};
use serde_json::{Value as Json, json};

use super::{Config, HfConfig};
use crate::torch::model::blocks::{Activation, AttentionConfig, LayerConfig, NormConfig, Residual};

pub fn gemma3(json: &Json) -> Result<Config> {
    let defaults = json!({
        "head_dim": 256, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        "vocab_size": 262_208, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
    });
    let hf = HfConfig::new(json, defaults)?;
    hf.activation("hidden_activation", "gelu_pytorch_tanh")?;
    for key in ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"] {
        ensure!(matches!(hf.json[key], Json::Null | Json::Bool(false)), "`{key}` is not supported");
    }
    let plus_one = |norm| NormConfig { offset: 1.0, ..norm };
    let config = hf.decoder(|layer| {
        let sliding_window =
            layer.sliding_window((layer.index as i64 + 1) % hf.size("sliding_window_pattern")? != 0)?;
        let rope = layer.local_or_global_rope(sliding_window.is_some(), "rope_local_base_freq")?;
        let qk_norms = Some(layer.qk_norms([hf.head_dim; 2]).map(plus_one));
        let attention = AttentionConfig { qk_norms, sliding_window, ..layer.attention(rope) }
            .with_scale(hf.get::<f64>("query_pre_attn_scalar")?.powf(-0.5));
        let (mlp, norm) = (layer.gated_mlp(Activation::GeGlu)?.into(), |module| plus_one(layer.norm(module)));
        Ok(LayerConfig {
            attention: Residual::sandwich(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            mlp: Residual::sandwich(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        })
    })?;
    Ok(Config { embedding_scale: (hf.hidden_size as f64).sqrt(), norm: plus_one(config.norm), ..config })
}
