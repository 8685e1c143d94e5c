//! LoRA: low-rank adapters on a model's projections, in the files that `peft` reads.

use std::{collections::BTreeSet, fs, num::NonZeroU16, path::Path};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexSet;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use super::{Config, ModelFiles, ModelSource, WeightFiles, WeightWriter, files::WEIGHTS, weights::TensorSpecs};

pub const CONFIG: &str = "adapter_config.json";
pub const ADAPTERS: &str = "adapter_model.safetensors";

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lora {
    pub rank: NonZeroU16,
    alpha: Option<f64>,
}

fn names(projection: &str) -> [String; 2] {
    ["A", "B"].map(|factor| format!("base_model.model.{projection}.lora_{factor}.weight"))
}

impl Lora {
    pub fn alpha(self) -> f64 {
        self.alpha.unwrap_or(2.0 * f64::from(self.rank.get()))
    }

    pub fn scale(self) -> f64 {
        self.alpha() / f64::from(self.rank.get())
    }

    /// Of A and of B, for projections that are each a name and an output size.
    pub fn specs(self, outputs: &[(String, i64)], input: i64) -> [TensorSpecs; 2] {
        let rank = self.rank.get().into();
        let each = outputs.iter().map(|(name, output)| (names(name), *output));
        let (a, b) = each.map(|([a, b], output)| ((a, vec![rank, input]), (b, vec![output, rank]))).unzip();
        [a, b]
    }

    /// As in `peft`, A is uniform and B is 0. The names are the seed, so every rank begins alike.
    pub fn fresh(a: &TensorSpecs, b: &TensorSpecs) -> [Tensor; 2] {
        let [a_shape, b_shape] = [a, b].map(|specs| [specs.iter().map(|(_, shape)| shape[0]).sum(), specs[0].1[1]]);
        let (mut random, bound) =
            (ChaCha8Rng::seed_from_u64(xxh3_64(a[0].0.as_bytes())), (a_shape[1] as f32).powf(-0.5));
        let values: Vec<f32> = (0..a_shape[0] * a_shape[1]).map(|_| random.random_range(-bound..bound)).collect();
        [Tensor::from_slice(&values).view(a_shape), Tensor::zeros(b_shape, (Kind::Float, Device::Cpu))]
    }

    /// Also returns the base model's name or folder, and its revision.
    pub fn read(folder: &Path) -> Result<(Self, String, Option<String>)> {
        let config: Json = serde_json::from_slice(&fs::read(folder.join(CONFIG))?)?;
        let is_set = |value: &Json| ![json!(null), json!(false), json!({}), json!([]), json!("none")].contains(value);
        let changing = [
            "target_parameters",
            "use_dora",
            "use_rslora",
            "rank_pattern",
            "alpha_pattern",
            "modules_to_save",
            "bias",
            "lora_bias",
        ];
        for key in
            changing.into_iter().chain(["trainable_token_indices", "layer_replication", "alora_invocation_tokens"])
        {
            ensure!(!is_set(&config[key]), "`{key}` is not supported; merge the adapter with peft");
        }
        // The others, such as PiSSA, take the adapters' first values out of the base model's weights.
        let start = &config["init_lora_weights"];
        ensure!(
            start
                .as_str()
                .is_none_or(|start| ["gaussian", "eva", "orthogonal", "nora"].contains(&&*start.to_lowercase())),
            "`init_lora_weights` is {start}, so the adapter may not fit its base model as that is stored; merge it with peft"
        );
        let lora = Self::deserialize(json!({ "rank": config["r"], "alpha": config["lora_alpha"] }));
        let base = config["base_model_name_or_path"].as_str().context("it names no base model")?;
        Ok((lora.context("`r` or `lora_alpha`")?, base.into(), config["revision"].as_str().map(String::from)))
    }

    pub fn write(self, folder: &Path, ModelFiles { source, adapted, .. }: &ModelFiles) -> Result<()> {
        // peft takes a module's last name to mean that module in every layer.
        let is_usual = *adapted == Self::projections(&source.config, None)?;
        let named = adapted.iter().map(|name| name.rsplit('.').next().filter(|_| is_usual).unwrap_or(name));
        let targets = IndexSet::<_>::from_iter(named);
        let config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": source.base,
            "revision": source.revision, "r": self.rank, "lora_alpha": self.alpha(), "target_modules": targets,
        });
        Ok(fs::write(folder.join(CONFIG), serde_json::to_string_pretty(&config)?)?)
    }

    /// The projections that these adapters are on, or that new ones go on. It refuses an adapter on anything else, which
    /// would otherwise be dropped in silence.
    pub fn projections(config: &Config, adapters: Option<&WeightFiles>) -> Result<IndexSet<String>> {
        let linears = config.linears().filter(|linear| linear.is_adapted || adapters.is_some());
        let all = linears.flat_map(|linear| &linear.outputs).map(|(name, _)| name.clone());
        let Some(adapters) = adapters else { return Ok(all.collect()) };
        let mut unused = BTreeSet::from_iter(adapters.listed().into_iter().map(|(name, _)| name));
        let adapted: IndexSet<String> =
            all.filter(|name| names(name).map(|factor| unused.remove(&factor)).contains(&true)).collect();
        if let Some(name) = unused.first() {
            bail!("the adapter `{name}` is not supported; merge it with peft");
        }
        ensure!(!adapted.is_empty(), "{ADAPTERS} holds no adapter");
        Ok(adapted)
    }
}

/// Turns a folder of adapters into a whole model, a weight at a time. Returns whether it was such a folder.
pub async fn merge(folder: &Path) -> Result<bool> {
    if !folder.join(CONFIG).exists() {
        return Ok(false);
    }
    let files = ModelFiles::fetch(ModelSource::in_folder(folder, None).await?).await?;
    let (Some(lora), Some(adapters)) = (files.source.lora, files.open_adapters()?) else { return Ok(false) };
    let base = WeightFiles::open(&files.shards)?;
    let mut all = base.listed();
    all.sort();
    let mut writer = WeightWriter::create(&folder.join(WEIGHTS), &all)?;
    for spec @ (name, shape) in &all {
        let mut values = base.read(&vec![spec.clone()], Kind::Float, Device::Cpu)?;
        let projection = name.strip_suffix(".weight").filter(|name| files.adapted.contains(*name));
        if let Some(projection) = projection {
            let factors = lora.specs(&[(projection.into(), shape[0])], shape[1]);
            let [a, b] = factors.map(|specs| adapters.read(&specs, Kind::Float, Device::Cpu));
            _ = values.addmm_(&(b? * lora.scale()), &a?);
        }
        writer = writer.append(&values)?;
    }
    writer.finish()?;
    files.texts.write(folder)?;
    files.write_config(folder)?;
    [CONFIG, ADAPTERS].into_iter().try_for_each(|name| fs::remove_file(folder.join(name)))?;
    Ok(true)
}
