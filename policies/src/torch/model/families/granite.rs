//! Granite: Llama with multipliers on its embeddings, attention scores, residual branches and logits. Granite MoE has
//! routed experts for its MLPs.

use anyhow::Result;
use serde_json::{Value as Json, json};

use super::{Config, HfConfig, HfLayer};
use crate::torch::model::blocks::{ExpertsConfig, MlpConfig};

pub fn granite(json: &Json) -> Result<Config> {
    with_multipliers(json, |layer| Ok(layer.swiglu()?.into()))
}

pub fn granite_moe(json: &Json) -> Result<Config> {
    with_multipliers(json, |layer| {
        let [num_experts, top_k] = layer.hf.experts("num_local_experts")?;
        let (hidden_size, intermediate_size) = (layer.hf.hidden_size, layer.hf.size("intermediate_size")?);
        let tensor =
            |module, shape: &[i64]| vec![(layer.name(&format!("block_sparse_moe.{module}.weight")), shape.into())];
        Ok(MlpConfig::Experts(ExpertsConfig {
            num_experts,
            top_k,
            norm_topk_prob: true,
            hidden_size,
            intermediate_size,
            router: tensor("router.layer", &[num_experts, hidden_size]),
            gate_up_proj: tensor("input_linear", &[num_experts, 2 * intermediate_size, hidden_size]),
            down_proj: tensor("output_linear", &[num_experts, hidden_size, intermediate_size]),
        }))
    })
}

fn with_multipliers(json: &Json, mlp: fn(HfLayer) -> Result<MlpConfig>) -> Result<Config> {
    let defaults =
        json!({ "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1 });
    let hf = HfConfig::new(json, defaults)?;
    let mut config = hf.decoder(|layer| {
        let attention = layer.attention(hf.rope()?).with_scale(hf.get("attention_multiplier")?);
        let (mut layer, scale) = (layer.pre_norm(attention, mlp(layer)?), hf.get("residual_multiplier")?);
        (layer.attention.scale, layer.mlp.scale) = (scale, scale);
        Ok(layer)
    })?;
    config.embedding_scale = hf.get("embedding_multiplier")?;
    // The LM head is linear, so its input can be scaled in place of the logits.
    config.norm.scale = hf.get::<f64>("logits_scaling")?.recip();
    Ok(config)
}
