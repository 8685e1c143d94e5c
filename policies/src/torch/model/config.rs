//! Reads `config.json`, in the layouts of transformers 4 and 5.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::{Parts, rope::Rope};

#[derive(Clone)]
pub struct Config {
    pub vocabulary: i64,
    pub width: i64,
    pub mlp_width: i64,
    pub layers: i64,
    pub heads: i64,
    pub kv_heads: i64,
    pub head_width: i64,
    pub norm_epsilon: f64,
    pub context_length: usize,
    pub rope: Rope,
    pub tied_embeddings: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
}

#[derive(Deserialize)]
struct Written {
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
    /// The embedding and the output head.
    pub fn tables(&self) -> [Parts; 2] {
        ["model.embed_tokens.weight", "lm_head.weight"]
            .map(|name| vec![(name.into(), vec![self.vocabulary, self.width])])
    }

    pub fn parse(json: &Json) -> Result<Self> {
        let is_set = |key: &str| json[key] == true;
        let attention_bias = is_set("attention_bias");
        let (qkv_bias, output_bias, mlp_bias, qk_norm, usual_head_width) = match json["model_type"].as_str() {
            Some("llama") => (attention_bias, attention_bias, is_set("mlp_bias"), false, None),
            Some("qwen2") => (true, false, false, false, None),
            Some("qwen3") => (attention_bias, attention_bias, false, true, Some(128)),
            _ => bail!("the architecture {} is not supported; llama, qwen2 and qwen3 are", json["model_type"]),
        };
        ensure!(json["quantization_config"].is_null(), "quantised weights are not supported");
        ensure!(!is_set("use_sliding_window"), "sliding-window attention is not supported");
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "the activation `{activation}` is not supported");

        let written = Written::deserialize(json).context("config.json")?;
        let heads = written.num_attention_heads;
        let kv_heads = written.num_key_value_heads.unwrap_or(heads);
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads can't share {kv_heads} key-value heads"
        );
        let rope = Rope::parse(json)?;
        Ok(Self {
            vocabulary: written.vocab_size.into(),
            width: written.hidden_size.into(),
            mlp_width: written.intermediate_size.into(),
            layers: written.num_hidden_layers.into(),
            heads: heads.into(),
            kv_heads: kv_heads.into(),
            head_width: written.head_dim.or(usual_head_width).unwrap_or(written.hidden_size / heads).into(),
            norm_epsilon: written.rms_norm_eps.unwrap_or(1e-6),
            context_length: written.max_position_embeddings.max(rope.stretched_context()),
            tied_embeddings: is_set("tie_word_embeddings"),
            rope,
            qkv_bias,
            output_bias,
            mlp_bias,
            qk_norm,
        })
    }
}
