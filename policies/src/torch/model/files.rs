//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use tch::{Device, Kind};

use super::{Config, Lora, WeightFiles, lora, weights::read_index};
use crate::{
    hub::Hub,
    text::{self, CONFIG, Chat, TextFiles},
};

pub const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// What is known of a model before its weights are fetched, so that one that can't run is refused quickly.
#[derive(Clone)]
pub struct ModelSource {
    /// A folder, or a name on the Hub.
    pub base: String,
    /// The commit that all the files of a model from the Hub are of.
    pub revision: Option<String>,
    pub config: Config,
    pub lora: Option<Lora>,
    /// Their file, unless there are none or they are new.
    adapters: Option<PathBuf>,
}

impl ModelSource {
    /// `lora` asks for adapters, where `weights` doesn't bring its own.
    pub async fn find(weights: &str, revision: Option<&str>, lora: Option<Lora>) -> Result<Self> {
        let folder = Path::new(weights);
        if !folder.is_absolute() || !folder.join(lora::CONFIG).exists() {
            let (config, revision) = read_config(weights, revision).await?;
            return Ok(Self { config, revision, base: weights.into(), lora, adapters: None });
        }
        let (own, base, trained_on) =
            Lora::read(folder).with_context(|| folder.join(lora::CONFIG).display().to_string())?;
        let (rank, alpha) = (own.rank, own.alpha());
        ensure!(
            lora.is_none_or(|asked| (asked.rank, asked.alpha()) == (rank, alpha)),
            "`lora` differs from the adapters in {weights}, which have the rank {rank} and the alpha {alpha}"
        );
        let found = read_config(&base, revision.or(trained_on.as_deref())).await;
        let (config, revision) = found.with_context(|| format!("can't find the base model of {weights}"))?;
        Ok(Self { config, revision, base, lora: Some(own), adapters: Some(folder.join(lora::ADAPTERS)) })
    }

    pub async fn in_folder(folder: &Path, lora: Option<Lora>) -> Result<Self> {
        Self::find(std::path::absolute(folder)?.to_str().context("the folder's path is not Unicode")?, None, lora).await
    }
}

async fn read_config(base: &str, revision: Option<&str>) -> Result<(Config, Option<String>)> {
    let (json, commit) = text::read_config(base, revision).await?;
    Ok((Config::parse(&json)?, commit))
}

pub struct ModelFiles {
    pub source: ModelSource,
    pub texts: TextFiles,
    pub shards: Vec<PathBuf>,
    /// The projections that have LoRA adapters.
    pub adapted: IndexSet<String>,
}

impl ModelFiles {
    pub async fn fetch(source: ModelSource) -> Result<Self> {
        let mut files = Self::locate(source).await?;
        let config = &mut files.source.config;
        config.tie_word_embeddings =
            config.tie_word_embeddings && !has_own_head(&WeightFiles::open(&files.shards)?, config)?;
        if files.source.lora.is_some() {
            files.adapted = Lora::projections(&files.source.config, files.open_adapters()?.as_ref())?;
        }
        Ok(files)
    }

    async fn locate(source: ModelSource) -> Result<Self> {
        let folder = Path::new(&source.base);
        if !folder.is_absolute() {
            return download(source).await;
        }
        let texts = TextFiles::fetch(&source.base, None, true).await?;
        Ok(Self { shards: WeightFiles::paths(&folder.join(WEIGHTS))?, source, texts, adapted: IndexSet::new() })
    }

    pub fn open_adapters(&self) -> Result<Option<WeightFiles>> {
        self.source.adapters.as_ref().map(|path| WeightFiles::open(std::slice::from_ref(path))).transpose()
    }

    /// Where the weights that training changes were read from. Absent for new adapters.
    pub fn open_trained(&self) -> Result<Option<WeightFiles>> {
        if self.source.lora.is_some() { self.open_adapters() } else { WeightFiles::open(&self.shards).map(Some) }
    }

    pub fn chat(&self) -> Result<Chat> {
        let Config { vocab_size, context_length, .. } = self.source.config;
        Chat::load(&self.texts, vocab_size, context_length)
    }

    /// The name of the file for the weights that training changes.
    pub fn trained_name(&self) -> &'static str {
        if self.source.lora.is_some() { lora::ADAPTERS } else { WEIGHTS }
    }

    /// Lays out a folder for those weights, in single precision.
    pub fn write_all_but_weights(&self, folder: &Path) -> Result<()> {
        self.texts.write(folder)?;
        match self.source.lora {
            Some(lora) => lora.write(folder, self),
            None => self.write_config(folder),
        }
    }

    pub(super) fn write_config(&self, folder: &Path) -> Result<()> {
        let mut config = self.texts.json(CONFIG)?;
        let key =
            if config.get("torch_dtype").is_some() && config.get("dtype").is_none() { "torch_dtype" } else { "dtype" };
        config[key] = "float32".into();
        config["tie_word_embeddings"] = self.source.config.tie_word_embeddings.into();
        Ok(fs::write(folder.join(CONFIG), serde_json::to_string_pretty(&config)?)?)
    }
}

/// As in transformers, a stored head that differs from the embedding outweighs a config that ties the two.
fn has_own_head(weights: &WeightFiles, config: &Config) -> Result<bool> {
    const CHUNK: usize = 1 << 22;
    let tables = config.tables();
    if !tables.iter().all(|table| weights.has(table)) {
        return Ok(false);
    }
    for start in (0..(config.vocab_size * config.hidden_size) as usize).step_by(CHUNK) {
        let read = |table| weights.read_range(table, start..start + CHUNK, Kind::Float, Device::Cpu);
        if !read(&tables[0])?.equal(&read(&tables[1])?) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn download(source: ModelSource) -> Result<ModelFiles> {
    let hub = Hub::new(&source.base, source.revision.as_deref())?;
    // The weights are fetched last. So once they are cached, the Hub has nothing to add, and needn't be reachable.
    let has_weights = hub.cached(WEIGHTS).await.is_some();
    let is_cached = has_weights || hub.cached(INDEX).await.is_some();
    let texts = TextFiles::fetch(&source.base, source.revision.as_deref(), is_cached).await?;
    let index = if has_weights { None } else { hub.get_optional(INDEX, is_cached).await? };
    let mut shards = Vec::new();
    for file in index.map_or(Ok([WEIGHTS.into()].into()), |index| read_index(&index))? {
        shards.push(hub.get(&file).await?);
    }
    Ok(ModelFiles { source, texts, shards, adapted: IndexSet::new() })
}
