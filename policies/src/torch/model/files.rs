//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use indexmap::{IndexMap, IndexSet};
use serde_json::Value as Json;
use tch::{Device, Kind};

use super::{Config, Lora, WeightFiles, hub::Hub, lora, weights::read_index};

const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TEXTS: [&str; 6] = [
    CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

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

/// Why a model can't be had now, which says nothing against it.
#[derive(Debug)]
pub struct Unavailable(String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Also returns the commit that it is of, if it is from the Hub.
async fn read_config(base: &str, revision: Option<&str>) -> Result<(Config, Option<String>)> {
    let (path, commit) = if Path::new(base).is_absolute() {
        ensure!(Path::new(base).is_dir(), Unavailable(format!("{base} is not a folder")));
        (Path::new(base).join(CONFIG), None)
    } else {
        let found = Hub::new(base, revision)?.get(CONFIG).await;
        let path = found.with_context(|| {
            Unavailable(format!("`{base}` is not a folder, and the Hugging Face Hub didn't give it"))
        })?;
        let commit = Hub::commit_of(&path);
        (path, commit)
    };
    let text = fs::read(path).with_context(|| format!("the model has no {CONFIG}"))?;
    let json = serde_json::from_slice(&text).with_context(|| format!("the model's {CONFIG} is not JSON"))?;
    Ok((Config::parse(&json)?, commit))
}

pub struct ModelFiles {
    pub source: ModelSource,
    /// Held in memory, so that they can be saved after the checkpoint that they came from is gone.
    texts: IndexMap<&'static str, String>,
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
        let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
        let texts = read_texts(TEXTS.into_iter().filter_map(|name| Some((name, present(name)?))))?;
        Ok(Self { shards: WeightFiles::paths(&folder.join(WEIGHTS))?, source, texts, adapted: IndexSet::new() })
    }

    pub fn open_adapters(&self) -> Result<Option<WeightFiles>> {
        self.source.adapters.as_ref().map(|path| WeightFiles::open(std::slice::from_ref(path))).transpose()
    }

    /// Where the weights that training changes were read from. Absent for new adapters.
    pub fn open_trained(&self) -> Result<Option<WeightFiles>> {
        if self.source.lora.is_some() { self.open_adapters() } else { WeightFiles::open(&self.shards).map(Some) }
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        self.texts.get(name).map(String::as_str).with_context(|| format!("the model has no {name}"))
    }

    pub fn json(&self, name: &str) -> Result<Json> {
        serde_json::from_str(self.text(name)?).with_context(|| format!("the model's {name} is not JSON"))
    }

    pub fn json_if_present(&self, name: &str) -> Result<Json> {
        if self.texts.contains_key(name) { self.json(name) } else { Ok(Json::Null) }
    }

    /// The name of the file for the weights that training changes.
    pub fn trained_name(&self) -> &'static str {
        if self.source.lora.is_some() { lora::ADAPTERS } else { WEIGHTS }
    }

    /// Lays out a folder for those weights, in single precision.
    pub fn write_all_but_weights(&self, folder: &Path) -> Result<()> {
        self.write_texts(folder)?;
        match self.source.lora {
            Some(lora) => lora.write(folder, self),
            None => self.write_config(folder),
        }
    }

    pub(super) fn write_texts(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let mut texts = self.texts.iter().filter(|(name, _)| **name != CONFIG);
        Ok(texts.try_for_each(|(name, text)| fs::write(folder.join(name), text))?)
    }

    pub(super) fn write_config(&self, folder: &Path) -> Result<()> {
        let mut config = self.json(CONFIG)?;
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

fn read_texts(paths: impl IntoIterator<Item = (&'static str, PathBuf)>) -> Result<IndexMap<&'static str, String>> {
    let read = |(name, path): (_, PathBuf)| Ok((name, fs::read_to_string(&path).context(path.display().to_string())?));
    paths.into_iter().map(read).collect()
}

async fn download(source: ModelSource) -> Result<ModelFiles> {
    let hub = Hub::new(&source.base, source.revision.as_deref())?;
    // The weights are fetched last. So once they are cached, the Hub has nothing to add, and needn't be reachable.
    let has_weights = hub.cached(WEIGHTS).await.is_some();
    let is_cached = has_weights || hub.cached(INDEX).await.is_some();
    let get_if_present = async |file| match hub.get_if_present(file).await {
        Err(_) if is_cached => Ok(None),
        found => found,
    };
    let mut texts = Vec::new();
    for file in TEXTS {
        texts.extend(get_if_present(file).await?.map(|path| (file, path)));
    }
    let index = if has_weights { None } else { get_if_present(INDEX).await? };
    let mut shards = Vec::new();
    for file in index.map_or(Ok([WEIGHTS.into()].into()), |index| read_index(&index))? {
        shards.push(hub.get(&file).await?);
    }
    Ok(ModelFiles { source, texts: read_texts(texts)?, shards, adapted: IndexSet::new() })
}
