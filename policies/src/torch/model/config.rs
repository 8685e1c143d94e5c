//! A model as its family describes it: every block, with its tensors' names and shapes.

use anyhow::Result;
use serde_json::Value as Json;

use super::{
    TensorSpecs,
    blocks::{LayerConfig, LinearConfig, MlpConfig, NormConfig, Rope},
    families,
};

#[derive(Clone)]
pub struct Config {
    /// `config.json` as it was read.
    pub json: Json,
    pub vocab_size: i64,
    pub hidden_size: i64,
    /// `max_position_embeddings`, as far as RoPE's scaling allows.
    pub context_length: usize,
    pub tie_word_embeddings: bool,
    /// Multiplies the embeddings.
    pub embedding_scale: f64,
    pub layers: Vec<LayerConfig>,
    pub norm: NormConfig,
}

fn distinct<T: PartialEq>(all: impl Iterator<Item = T>) -> Vec<T> {
    all.fold(Vec::new(), |mut seen, one| {
        seen.extend((!seen.contains(&one)).then_some(one));
        seen
    })
}

impl Config {
    pub fn parse(json: &Json) -> Result<Self> {
        families::describe(json)
    }

    /// The embedding and the LM head.
    pub fn tables(&self) -> [TensorSpecs; 2] {
        ["model.embed_tokens.weight", "lm_head.weight"]
            .map(|name| vec![(name.into(), vec![self.vocab_size, self.hidden_size])])
    }

    /// Each kind that a layer has, once.
    pub fn ropes(&self) -> Vec<&Rope> {
        distinct(self.layers.iter().filter_map(|layer| layer.attention.block.rope.as_ref()))
    }

    /// The same for sliding windows, with `None` for full attention.
    pub fn windows(&self) -> Vec<Option<usize>> {
        distinct(self.layers.iter().map(|layer| layer.attention.block.sliding_window))
    }

    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mlp.block, MlpConfig::Experts(_)))
    }

    pub fn linears(&self) -> impl Iterator<Item = &LinearConfig> {
        self.layers.iter().flat_map(LayerConfig::linears)
    }
}
