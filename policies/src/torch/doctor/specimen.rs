//! A tiny model with seeded random weights, in a temporary folder.

use std::{fs, sync::Arc};

use anyhow::{Context, Result};
use futures::executor::block_on;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;
use tch::{Kind, Tensor};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::torch::{
    chat::Chat,
    engine::{Engine, Setup},
    memory::{Costs, Wishes},
    model::{Compute, Config, Lora, ModelFiles, Source},
    ranks::Ranks,
};

pub const END: u32 = 256;

pub struct Specimen {
    _folder: TempDir,
    pub source: Source,
}

impl Specimen {
    /// It has the heads and the blocks of `like`, since those choose the kernels, or else Qwen3's.
    pub fn new(like: Option<&Config>, lora: Option<Lora>) -> Result<Self> {
        let folder = tempfile::tempdir().context("can't make a temporary folder")?;
        let config = json!({
            "model_type": "qwen3", "vocab_size": 10_240, "hidden_size": 320, "intermediate_size": 384,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
            "max_position_embeddings": 2048, "eos_token_id": END,
        });
        fs::write(folder.path().join("config.json"), config.to_string())?;
        fs::write(folder.path().join("tokenizer.json"), tokenizer())?;
        fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].content }}")?;
        let mut source = block_on(Source::in_folder(folder.path(), lora))?;
        if let Some(like) = like {
            let Config { vocabulary, width, mlp_width, layers, kv_heads, context_length, .. } = source.config;
            let (heads, vocabulary) = (kv_heads * like.heads / like.kv_heads, vocabulary + like.vocabulary % 8);
            source.config =
                Config { vocabulary, width, mlp_width, layers, heads, kv_heads, context_length, ..like.clone() };
        }
        Tensor::write_safetensors(&weights(&source.config), folder.path().join("model.safetensors"))?;
        Ok(Self { _folder: folder, source })
    }

    pub fn load(&self, compute: Compute, ranks: Arc<Ranks>) -> Result<Engine> {
        let files = block_on(ModelFiles::fetch(self.source.clone()))?;
        let chat = Arc::new(Chat::load(&files, &self.source.config)?);
        let wishes = Wishes { cache_tokens: Some(4096), pass_tokens: None, recompute: Some(true), longest: 0 };
        let limits = Costs::new(&self.source, compute, Some(1), wishes).limits(None);
        let engine = Engine::load(Setup { files, chat, compute, limits, ranks: Some(ranks), checkpoint: None })?;
        // New adapters add nothing, which would hide a fault in them.
        let random = &mut ChaCha8Rng::seed_from_u64(1);
        for adapter in engine.model.tensors().filter(|_| self.source.lora.is_some()) {
            adapter.shallow_clone().copy_(&values(random, &adapter.size(), 0.0, 0.05));
        }
        engine.model.refresh();
        Ok(engine)
    }
}

/// A token for each byte, and one that ends an output.
fn tokenizer() -> String {
    let mut bytes: Vec<char> = ByteLevel::alphabet().into_iter().collect();
    bytes.sort_unstable();
    let vocabulary: serde_json::Map<_, _> =
        bytes.iter().zip(0..).map(|(byte, id)| (byte.to_string(), json!(id))).collect();
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let end = json!({
        "id": END, "content": "<end>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] });
    json!({ "added_tokens": [end], "pre_tokenizer": level, "decoder": level, "model": model }).to_string()
}

/// Every weight that a config of these sizes may ask for.
fn weights(config: &Config) -> Vec<(String, Tensor)> {
    let Config { vocabulary, width, mlp_width, head_width, .. } = *config;
    let (queries, keys, mut all) = (config.heads * head_width, config.kv_heads * head_width, Vec::new());
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let mut add = |name: String, shape: &[i64]| {
        // Norms above 1 sharpen attention, so that one wrong key shows.
        let (mean, spread) =
            if name.contains("norm") { (1.3, 0.2) } else { (0.0, (shape[shape.len() - 1] as f32).powf(-0.5)) };
        all.push((name, values(random, shape, mean, spread)));
    };
    for table in ["model.embed_tokens", "lm_head"].iter().take(if config.tied_embeddings { 1 } else { 2 }) {
        add(format!("{table}.weight"), &[vocabulary, width]);
    }
    add("model.norm.weight".into(), &[width]);
    for layer in (0..config.layers).map(|layer| format!("model.layers.{layer}")) {
        #[rustfmt::skip]
        let projections = [
            ("self_attn.q", queries, width), ("self_attn.k", keys, width), ("self_attn.v", keys, width),
            ("self_attn.o", width, queries), ("mlp.gate", mlp_width, width), ("mlp.up", mlp_width, width),
            ("mlp.down", width, mlp_width),
        ];
        for (name, outputs, inputs) in projections {
            add(format!("{layer}.{name}_proj.weight"), &[outputs, inputs]);
            add(format!("{layer}.{name}_proj.bias"), &[outputs]);
        }
        let norms = [("input_layernorm", width), ("post_attention_layernorm", width)];
        for (name, width) in
            norms.into_iter().chain([("self_attn.q_norm", head_width), ("self_attn.k_norm", head_width)])
        {
            add(format!("{layer}.{name}.weight"), &[width]);
        }
    }
    all
}

/// Evenly spread with this standard deviation. bf16 holds them exactly, so every type starts from the same.
fn values(random: &mut ChaCha8Rng, shape: &[i64], mean: f32, spread: f32) -> Tensor {
    let draw = |_: i64| mean + spread * 3_f32.sqrt() * random.random_range(-1.0..1.0);
    Tensor::from_slice(&(0..shape.iter().product()).map(draw).collect::<Vec<_>>()).view(shape).to_kind(Kind::BFloat16)
}
