//! Reads `config.json`, in the layouts of transformers 4 and 5.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::{TensorSpecs, rope::Rope};

/// The names are those of `config.json`, where it has one.
#[derive(Clone)]
pub struct Config {
    pub vocab_size: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: i64,
    pub num_attention_heads: i64,
    pub num_key_value_heads: i64,
    pub head_dim: i64,
    pub rms_norm_eps: f64,
    /// `max_position_embeddings`, or more under YaRN.
    pub context_length: usize,
    pub rope: Rope,
    pub tie_word_embeddings: bool,
    pub qkv_bias: bool,
    pub o_proj_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
}

/// The keys as they are written, before defaults.
#[derive(Deserialize)]
struct HfConfig {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    max_position_embeddings: usize,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    rms_norm_eps: Option<f64>,
}

impl Config {
    /// The embedding and the LM head.
    pub fn tables(&self) -> [TensorSpecs; 2] {
        ["model.embed_tokens.weight", "lm_head.weight"]
            .map(|name| vec![(name.into(), vec![self.vocab_size, self.hidden_size])])
    }

    pub fn parse(json: &Json) -> Result<Self> {
        let is_set = |key: &str| json[key] == true;
        let attention_bias = is_set("attention_bias");
        let (qkv_bias, o_proj_bias, mlp_bias, qk_norm, default_head_dim) = match json["model_type"].as_str() {
            Some("llama") => (attention_bias, attention_bias, is_set("mlp_bias"), false, None),
            Some("qwen2") => (true, false, false, false, None),
            Some("qwen3") => (attention_bias, attention_bias, false, true, Some(128)),
            _ => bail!("the architecture {} is not supported; llama, qwen2 and qwen3 are", json["model_type"]),
        };
        ensure!(json["quantization_config"].is_null(), "quantised weights are not supported");
        ensure!(!is_set("use_sliding_window"), "sliding-window attention is not supported");
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "the activation `{activation}` is not supported");

        let hf = HfConfig::deserialize(json).context("config.json")?;
        let heads = hf.num_attention_heads;
        let kv_heads = hf.num_key_value_heads.unwrap_or(heads);
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads can't share {kv_heads} key-value heads"
        );
        let rope = Rope::parse(json)?;
        Ok(Self {
            vocab_size: hf.vocab_size.into(),
            hidden_size: hf.hidden_size.into(),
            intermediate_size: hf.intermediate_size.into(),
            num_hidden_layers: hf.num_hidden_layers.into(),
            num_attention_heads: heads.into(),
            num_key_value_heads: kv_heads.into(),
            head_dim: hf.head_dim.or(default_head_dim).unwrap_or(hf.hidden_size / heads).into(),
            rms_norm_eps: hf.rms_norm_eps.unwrap_or(1e-6),
            context_length: hf.max_position_embeddings.max(rope.stretched_context()),
            tie_word_embeddings: is_set("tie_word_embeddings"),
            rope,
            qkv_bias,
            o_proj_bias,
            mlp_bias,
            qk_norm,
        })
    }
}
