//! Reads `config.json`, in the layouts of transformers 4 and 5, and makes the blocks that most families have.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use crate::torch::model::{
    Config,
    blocks::{
        Activation, AttentionConfig, DenseConfig, LayerConfig, LinearConfig, MlpConfig, NormConfig, Residual, Rope,
    },
};

/// Of layers, and of experts in one.
const MOST_BLOCKS: i64 = 2048;
const MOST_SIZE: i64 = 1 << 22;

pub struct HfConfig {
    written: Json,
    pub json: Json,
    pub hidden_size: i64,
    pub heads: i64,
    pub kv_heads: i64,
    pub head_dim: i64,
    epsilon: f64,
}

/// One layer's view of it, which names modules within that layer.
#[derive(Clone, Copy)]
pub struct HfLayer<'a> {
    pub hf: &'a HfConfig,
    pub index: usize,
}

impl HfConfig {
    /// `defaults` are the family's in transformers, for keys that are left out.
    pub fn new(written: &Json, defaults: Json) -> Result<Self> {
        let mut json = json!({ "hidden_act": "silu", "rms_norm_eps": 1e-6 });
        for (key, value) in [&defaults, written].into_iter().filter_map(Json::as_object).flatten() {
            json[key] = value.clone();
        }
        let mut hf =
            Self { written: written.clone(), json, hidden_size: 0, heads: 0, kv_heads: 0, head_dim: 0, epsilon: 0.0 };
        (hf.hidden_size, hf.heads) = (hf.size("hidden_size")?, hf.size("num_attention_heads")?);
        hf.kv_heads = hf.optional_size("num_key_value_heads")?.unwrap_or(hf.heads);
        hf.head_dim = hf.optional_size("head_dim")?.unwrap_or(hf.hidden_size / hf.heads);
        hf.epsilon = hf.get("rms_norm_eps")?;
        ensure!(
            hf.heads % hf.kv_heads == 0,
            "config.json: {} heads can't share {} key-value heads",
            hf.heads,
            hf.kv_heads
        );
        Ok(hf)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        T::deserialize(&self.json[key]).with_context(|| format!("config.json: `{key}`"))
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.json[key] == true
    }

    pub fn size(&self, key: &str) -> Result<i64> {
        self.optional_size(key)?.with_context(|| format!("config.json has no `{key}`"))
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<i64>> {
        let size: Option<i64> = self.get(key)?;
        ensure!(
            size.is_none_or(|size| (1..=MOST_SIZE).contains(&size)),
            "config.json: `{key}` must be from 1 to {MOST_SIZE}"
        );
        Ok(size)
    }

    /// The number of experts in a layer, and how many a token goes to.
    pub fn experts(&self, key: &str) -> Result<[i64; 2]> {
        let [experts, top_k] = [self.size(key)?, self.size("num_experts_per_tok")?];
        ensure!(top_k <= experts && experts <= MOST_BLOCKS, "config.json: can't route to {top_k} of {experts} experts");
        self.activation("hidden_act", "silu")?;
        Ok([experts, top_k])
    }

    pub fn activation(&self, key: &str, expected: &str) -> Result<()> {
        ensure!(self.json[key] == expected, "the activation {} is not supported", self.json[key]);
        Ok(())
    }

    /// For a family whose layers all rotate alike.
    pub fn rope(&self) -> Result<Rope> {
        whole(self.partial_rope()?)
    }

    /// The same, of only as much of a head as `partial_rotary_factor` says.
    pub fn partial_rope(&self) -> Result<Rope> {
        let key = if self.json["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" };
        Rope::parse(&self.json, &self.json[key], self.head_dim)
    }

    pub fn norm(&self, name: String, size: i64) -> NormConfig {
        NormConfig { name, size, epsilon: self.epsilon, offset: 0.0, scale: 1.0 }
    }

    /// An embedding, these layers, a last norm and an LM head.
    pub fn decoder(&self, layer: impl Fn(HfLayer) -> Result<LayerConfig>) -> Result<Config> {
        let (count, stated) = (self.size("num_hidden_layers")?, self.get("max_position_embeddings")?);
        ensure!(count <= MOST_BLOCKS, "config.json: `num_hidden_layers` can be at most {MOST_BLOCKS}");
        let mut config = Config {
            json: self.written.clone(),
            vocab_size: self.size("vocab_size")?,
            hidden_size: self.hidden_size,
            context_length: stated,
            tie_word_embeddings: self.is_set("tie_word_embeddings"),
            embedding_scale: 1.0,
            layers: (0..count as usize).map(|index| layer(HfLayer { hf: self, index })).collect::<Result<_>>()?,
            norm: self.norm("model.norm".into(), self.hidden_size),
        };
        config.context_length = config.ropes().iter().map(|rope| rope.context_length(stated)).max().unwrap_or(stated);
        Ok(config)
    }
}

fn whole(rope: Rope) -> Result<Rope> {
    ensure!(!rope.is_partial(), "partial rotation is not supported in this architecture");
    Ok(rope)
}

impl HfLayer<'_> {
    pub fn name(self, module: &str) -> String {
        format!("model.layers.{}.{module}", self.index)
    }

    /// Of the residual stream.
    pub fn norm(self, module: &str) -> NormConfig {
        self.hf.norm(self.name(module), self.hf.hidden_size)
    }

    pub fn qk_norms(self, [queries, keys]: [i64; 2]) -> [NormConfig; 2] {
        [("self_attn.q_norm", queries), ("self_attn.k_norm", keys)]
            .map(|(module, size)| self.hf.norm(self.name(module), size))
    }

    pub fn linear(self, outputs: &[(&str, i64)], input: i64, has_bias: bool) -> LinearConfig {
        let outputs = outputs.iter().map(|(module, size)| (self.name(module), *size)).collect();
        LinearConfig { outputs, input, has_bias, is_adapted: true }
    }

    /// Grouped-query attention over all earlier tokens.
    pub fn attention(self, rope: Rope) -> AttentionConfig {
        let (&HfConfig { hidden_size, heads, kv_heads, head_dim, .. }, has_bias) =
            (self.hf, self.hf.is_set("attention_bias"));
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let qkv = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        AttentionConfig {
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            qkv_proj: self.linear(&qkv, hidden_size, has_bias),
            o_proj: self.linear(&[("self_attn.o_proj", hidden_size)], queries, has_bias),
            qk_norms: None,
            rope: Some(rope),
            sliding_window: None,
        }
    }

    /// The window, if this layer has one. `by_default` holds where there are no `layer_types`.
    pub fn sliding_window(self, by_default: bool) -> Result<Option<usize>> {
        let slides = match &self.hf.json["layer_types"][self.index] {
            Json::Null => by_default,
            kind if kind == "sliding_attention" => true,
            kind if kind == "full_attention" => false,
            kind => bail!("the layer type {kind} is not supported"),
        };
        let window = if slides { self.hf.optional_size("sliding_window")? } else { None };
        Ok(window.map(|window| window as usize))
    }

    /// For a family whose sliding layers rotate differently. In transformers 4 they are unscaled, with this theta.
    pub fn local_or_global_rope(self, is_local: bool, local_theta: &str) -> Result<Rope> {
        let HfConfig { json, head_dim, .. } = self.hf;
        let mut table = match &json["rope_parameters"][if is_local { "sliding_attention" } else { "full_attention" }] {
            Json::Null if is_local => json!({}),
            Json::Null => return self.hf.rope(),
            own => own.clone(),
        };
        if let Some(table) = table.as_object_mut().filter(|_| is_local) {
            table.entry("rope_theta").or_insert(json[local_theta].clone());
        }
        whole(Rope::parse(json, &table, *head_dim)?)
    }

    pub fn gated_mlp(self, activation: Activation) -> Result<DenseConfig> {
        let (hidden_size, size, has_bias) =
            (self.hf.hidden_size, self.hf.size("intermediate_size")?, self.hf.is_set("mlp_bias"));
        Ok(DenseConfig {
            gate_up_proj: self.linear(&[("mlp.gate_proj", size), ("mlp.up_proj", size)], hidden_size, has_bias),
            down_proj: self.linear(&[("mlp.down_proj", hidden_size)], size, has_bias),
            activation,
        })
    }

    pub fn swiglu(self) -> Result<DenseConfig> {
        self.hf.activation("hidden_act", "silu")?;
        self.gated_mlp(Activation::SwiGlu)
    }

    /// Llama's layer: a norm before each block.
    pub fn pre_norm(self, attention: AttentionConfig, mlp: impl Into<MlpConfig>) -> LayerConfig {
        LayerConfig {
            attention: Residual::pre_norm(self.norm("input_layernorm"), attention),
            mlp: Residual::pre_norm(self.norm("post_attention_layernorm"), mlp.into()),
        }
    }
}
