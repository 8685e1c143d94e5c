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
    device::Compute,
    distributed::ProcessGroup,
    engine::{Engine, Setup},
    model::{Config, FrozenWeights, Lora, MemoryEstimate, ModelFiles, ModelSource, Overrides},
    text::Chat,
};

pub const END: u32 = 256;

pub struct TinyModel {
    _folder: TempDir,
    pub source: ModelSource,
}

impl TinyModel {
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
        let mut source = block_on(ModelSource::in_folder(folder.path(), lora))?;
        if let Some(like) = like {
            let Config {
                vocab_size,
                hidden_size,
                intermediate_size,
                num_hidden_layers,
                num_key_value_heads,
                context_length,
                ..
            } = source.config;
            let num_attention_heads = num_key_value_heads * like.num_attention_heads / like.num_key_value_heads;
            let vocab_size = vocab_size + like.vocab_size % 8;
            source.config = Config {
                vocab_size,
                hidden_size,
                intermediate_size,
                num_hidden_layers,
                num_attention_heads,
                num_key_value_heads,
                context_length,
                ..like.clone()
            };
        }
        Tensor::write_safetensors(&weights(&source.config), folder.path().join("model.safetensors"))?;
        Ok(Self { _folder: folder, source })
    }

    pub fn load(&self, compute: Compute, ranks: Arc<ProcessGroup>) -> Result<Engine> {
        let files = block_on(ModelFiles::fetch(self.source.clone()))?;
        let chat = Arc::new(Chat::load(&files, &self.source.config)?);
        let overrides =
            Overrides { cache_tokens: Some(4096), pass_tokens: None, recompute: Some(true), max_seq_len: 0 };
        let limits = MemoryEstimate::new(&self.source, compute, Some(1), overrides).limits(None);
        let setup = Setup { files, chat, compute, limits, ranks: Some(ranks), checkpoint: None };
        let engine = Engine::load(setup, &mut FrozenWeights::default())?;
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
    let vocab: serde_json::Map<_, _> = bytes.iter().zip(0..).map(|(byte, id)| (byte.to_string(), json!(id))).collect();
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let end = json!({
        "id": END, "content": "<end>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
    json!({ "added_tokens": [end], "pre_tokenizer": level, "decoder": level, "model": model }).to_string()
}

/// Every weight that a config of these sizes may ask for.
fn weights(config: &Config) -> Vec<(String, Tensor)> {
    let Config { vocab_size, hidden_size, intermediate_size, head_dim, .. } = *config;
    let (queries, keys, mut all) =
        (config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim, Vec::new());
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let mut add = |name: String, shape: &[i64]| {
        // Norms above 1 sharpen attention, so that one wrong key shows.
        let (mean, spread) =
            if name.contains("norm") { (1.3, 0.2) } else { (0.0, (shape[shape.len() - 1] as f32).powf(-0.5)) };
        all.push((name, values(random, shape, mean, spread)));
    };
    for table in ["model.embed_tokens", "lm_head"].iter().take(if config.tie_word_embeddings { 1 } else { 2 }) {
        add(format!("{table}.weight"), &[vocab_size, hidden_size]);
    }
    add("model.norm.weight".into(), &[hidden_size]);
    for layer in (0..config.num_hidden_layers).map(|layer| format!("model.layers.{layer}")) {
        #[rustfmt::skip]
        let projections = [
            ("self_attn.q", queries, hidden_size), ("self_attn.k", keys, hidden_size), ("self_attn.v", keys, hidden_size),
            ("self_attn.o", hidden_size, queries), ("mlp.gate", intermediate_size, hidden_size), ("mlp.up", intermediate_size, hidden_size),
            ("mlp.down", hidden_size, intermediate_size),
        ];
        for (name, outputs, inputs) in projections {
            add(format!("{layer}.{name}_proj.weight"), &[outputs, inputs]);
            add(format!("{layer}.{name}_proj.bias"), &[outputs]);
        }
        let norms = [("input_layernorm", hidden_size), ("post_attention_layernorm", hidden_size)];
        for (name, size) in norms.into_iter().chain([("self_attn.q_norm", head_dim), ("self_attn.k_norm", head_dim)]) {
            add(format!("{layer}.{name}.weight"), &[size]);
        }
    }
    all
}

/// Evenly spread with this standard deviation. bf16 holds them exactly, so every type starts from the same.
fn values(random: &mut ChaCha8Rng, shape: &[i64], mean: f32, spread: f32) -> Tensor {
    let draw = |_: i64| mean + spread * 3_f32.sqrt() * random.random_range(-1.0..1.0);
    Tensor::from_slice(&(0..shape.iter().product()).map(draw).collect::<Vec<_>>()).view(shape).to_kind(Kind::BFloat16)
}
