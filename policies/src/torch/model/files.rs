//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::Value as Json;

use super::{Config, hub::Hub};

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

pub struct ModelFiles {
    /// Held in memory, so that they can be saved after the checkpoint that they came from is gone.
    texts: IndexMap<&'static str, String>,
    pub shards: Vec<PathBuf>,
}

impl ModelFiles {
    pub async fn find(weights: &str) -> Result<Self> {
        if Path::new(weights).is_absolute() {
            return Self::in_folder(Path::new(weights));
        }
        download(weights).await
    }

    pub fn in_folder(folder: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
        let texts = TEXTS.into_iter().filter_map(|name| Some((name, present(name)?)));
        let index = present(INDEX).filter(|_| present(WEIGHTS).is_none());
        let shards = shard_names(index)?.iter().map(|name| folder.join(name)).collect();
        Ok(Self { texts: read_texts(texts)?, shards })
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

    /// Lays out a folder for weights in single precision.
    pub fn write_all_but_weights(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        for (name, text) in &self.texts {
            fs::write(folder.join(name), text)?;
        }
        let mut config = self.json(CONFIG)?;
        let key =
            if config.get("torch_dtype").is_some() && config.get("dtype").is_none() { "torch_dtype" } else { "dtype" };
        config[key] = "float32".into();
        Ok(fs::write(folder.join(CONFIG), serde_json::to_string_pretty(&config)?)?)
    }
}

fn read_texts(paths: impl IntoIterator<Item = (&'static str, PathBuf)>) -> Result<IndexMap<&'static str, String>> {
    let read = |(name, path): (_, PathBuf)| Ok((name, fs::read_to_string(&path).context(path.display().to_string())?));
    paths.into_iter().map(read).collect()
}

fn shard_names(index: Option<PathBuf>) -> Result<BTreeSet<String>> {
    let Some(index) = index else { return Ok([WEIGHTS.into()].into()) };
    let index: Json = serde_json::from_slice(&fs::read(index)?).context(INDEX)?;
    let names = index["weight_map"].as_object().with_context(|| format!("{INDEX} has no weight_map"))?.values();
    let names: BTreeSet<String> = names.filter_map(|name| name.as_str().map(String::from)).collect();
    ensure!(names.iter().all(|name| !name.contains('/')), "{INDEX} names a file outside the model's folder");
    Ok(names)
}

async fn download(name: &str) -> Result<ModelFiles> {
    let hub = Hub::new(name)?;
    let config = hub.get(CONFIG).await;
    let config =
        config.with_context(|| format!("`{name}` is not a folder, and the Hugging Face Hub didn't give it"))?;
    // Before any large download, so that an unsupported model is refused quickly.
    Config::parse(&serde_json::from_slice(&fs::read(config)?).context(CONFIG)?)?;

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
    for file in shard_names(index)? {
        shards.push(hub.get(&file).await?);
    }
    Ok(ModelFiles { texts: read_texts(texts)?, shards })
}
