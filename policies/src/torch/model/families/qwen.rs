//! Qwen2 is Llama with biases on its queries, keys and values. Qwen3 has QK-norm instead, and Qwen3-MoE routed experts.

use anyhow::Result;
use serde_json::{Value as Json, json};

use super::{Config, HfConfig, HfLayer};
use crate::torch::model::blocks::{AttentionConfig, ExpertsConfig, MlpConfig};

pub fn qwen2(json: &Json) -> Result<Config> {
    let hf = HfConfig::new(json, json!({ "sliding_window": 4096, "max_window_layers": 28 }))?;
    hf.decoder(|layer| {
        let mut attention = attention(layer)?;
        (attention.qkv_proj.has_bias, attention.o_proj.has_bias) = (true, false);
        Ok(layer.pre_norm(attention, layer.swiglu()?))
    })
}

pub fn qwen3(json: &Json) -> Result<Config> {
    let hf = HfConfig::new(json, json!({ "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28 }))?;
    hf.decoder(|layer| Ok(layer.pre_norm(with_qk_norm(layer)?, layer.swiglu()?)))
}

pub fn qwen3_moe(json: &Json) -> Result<Config> {
    let mut hf = HfConfig::new(json, json!({ "decoder_sparse_step": 1, "sliding_window": 4096 }))?;
    // If any of its layers slides, all do.
    hf.json["max_window_layers"] = 0.into();
    let dense = hf.get::<Option<Vec<usize>>>("mlp_only_layers")?.unwrap_or_default();
    hf.decoder(|layer| {
        if !dense.contains(&layer.index) && (layer.index as i64 + 1) % hf.size("decoder_sparse_step")? == 0 {
            return Ok(layer.pre_norm(with_qk_norm(layer)?, experts(layer)?));
        }
        // peft would take adapters on these for the experts'.
        let mut mlp = layer.swiglu()?;
        (mlp.gate_up_proj.is_adapted, mlp.down_proj.is_adapted) = (false, false);
        Ok(layer.pre_norm(with_qk_norm(layer)?, mlp))
    })
}

fn attention(layer: HfLayer) -> Result<AttentionConfig> {
    let sliding_window = match layer.hf.is_set("use_sliding_window") {
        true => layer.sliding_window(layer.index >= layer.hf.get("max_window_layers")?)?,
        false => None,
    };
    Ok(AttentionConfig { sliding_window, ..layer.attention(layer.hf.rope()?) })
}

fn with_qk_norm(layer: HfLayer) -> Result<AttentionConfig> {
    Ok(AttentionConfig { qk_norms: Some(layer.qk_norms([layer.hf.head_dim; 2])), ..attention(layer)? })
}

fn experts(layer @ HfLayer { hf, .. }: HfLayer) -> Result<MlpConfig> {
    let [num_experts, top_k] =
        hf.experts(if hf.json["num_local_experts"].is_null() { "num_experts" } else { "num_local_experts" })?;
    let (hidden_size, intermediate_size) = (hf.hidden_size, hf.size("moe_intermediate_size")?);
    let of_each = |modules: &[&str], shape: [i64; 2]| {
        let names =
            (0..num_experts).flat_map(|n| modules.iter().map(move |module| format!("mlp.experts.{n}.{module}.weight")));
        names.map(|name| (layer.name(&name), shape.into())).collect()
    };
    Ok(MlpConfig::Experts(ExpertsConfig {
        num_experts,
        top_k,
        norm_topk_prob: hf.is_set("norm_topk_prob"),
        hidden_size,
        intermediate_size,
        router: vec![(layer.name("mlp.gate.weight"), vec![num_experts, hidden_size])],
        gate_up_proj: of_each(&["gate_proj", "up_proj"], [intermediate_size, hidden_size]),
        down_proj: of_each(&["down_proj"], [hidden_size, intermediate_size]),
    }))
}
