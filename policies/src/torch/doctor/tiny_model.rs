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
};

pub const END: u32 = 256;
/// Shorter than the checks' prompts.
const WINDOW: usize = 24;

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
            source.config = shrunk(like, &source.config)?;
        }
        Tensor::write_safetensors(&weights(&source.config), folder.path().join("model.safetensors"))?;
        Ok(Self { _folder: folder, source })
    }

    pub fn load(&self, compute: Compute, ranks: Arc<ProcessGroup>) -> Result<Engine> {
        let files = block_on(ModelFiles::fetch(self.source.clone()))?;
        let chat = Arc::new(files.chat()?);
        let overrides =
            Overrides { cache_tokens: Some(4096), pass_tokens: None, recompute: Some(true), max_seq_len: 0 };
        let limits = MemoryEstimate::new(&self.source, compute, Some(1), overrides).limits(None);
        let setup = Setup { files, chat, compute, limits, verdict_depth: 1.0, ranks: Some(ranks), checkpoint: None };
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

/// The blocks and heads of `like`, at the other sizes of `tiny`, in its first layer and the first that attends otherwise.
fn shrunk(like: &Config, tiny: &Config) -> Result<Config> {
    let (attention, mut json) = (&like.layers[0].attention.block, like.json.clone());
    for key in ["hidden_size", "intermediate_size", "num_key_value_heads"] {
        json[key] = tiny.json[key].clone();
    }
    let kv_heads = tiny.layers[0].attention.block.num_key_value_heads;
    json["num_attention_heads"] = (kv_heads * attention.num_attention_heads / attention.num_key_value_heads).into();
    json["head_dim"] = attention.head_dim.into();
    json["vocab_size"] = (tiny.vocab_size + like.vocab_size % 8).into();
    // Every token goes to both, since rounding could tip a choice between experts.
    for key in ["num_experts", "num_local_experts", "num_experts_per_tok"] {
        json[key] = 2.into();
    }
    let mut config = Config { context_length: tiny.context_length, ..Config::parse(&json)? };
    let kinds = Vec::from_iter(
        config.layers.iter().map(|layer| (layer.attention.block.sliding_window, layer.attention.block.rope.is_some())),
    );
    let second = kinds.iter().position(|kind| *kind != kinds[0]).unwrap_or(1);
    config.layers = [0, second].iter().filter_map(|&n| config.layers.get(n).cloned()).collect();
    for window in config.layers.iter_mut().filter_map(|layer| layer.attention.block.sliding_window.as_mut()) {
        *window = WINDOW;
    }
    Ok(config)
}

fn weights(config: &Config) -> Vec<(String, Tensor)> {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let tables = config.tables().into_iter().take(if config.tie_word_embeddings { 1 } else { 2 });
    let projections = tables.chain(config.layers.iter().map(|layer| layer.projections())).flatten();
    let projections = projections.map(|(name, shape)| (0.0, (shape[shape.len() - 1] as f32).powf(-0.5), name, shape));
    // Gains above 1 sharpen attention, so that one wrong key shows.
    let norms = config.layers.iter().flat_map(|layer| layer.norms()).chain([&config.norm]);
    let norms = norms
        .flat_map(|norm| norm.weights().into_iter().map(|(name, shape)| (1.3 - norm.offset as f32, 0.2, name, shape)));
    projections.chain(norms).map(|(mean, spread, name, shape)| (name, values(random, &shape, mean, spread))).collect()
}

/// Evenly spread with this standard deviation. bf16 holds them exactly, so every type starts from the same.
fn values(random: &mut ChaCha8Rng, shape: &[i64], mean: f32, spread: f32) -> Tensor {
    let draw = |_: i64| mean + spread * 3_f32.sqrt() * random.random_range(-1.0..1.0);
    Tensor::from_slice(&(0..shape.iter().product()).map(draw).collect::<Vec<_>>()).view(shape).to_kind(Kind::BFloat16)
}
