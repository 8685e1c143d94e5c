//! A model's files other than its weights, from a folder or from the Hugging Face Hub.

use std::{fmt, fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::Value as Json;
use tokio::time::timeout;

use crate::hub::Hub;

pub const CONFIG: &str = "config.json";
const NAMES: [&str; 6] = [
    CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

/// Why a model can't be had now, which says nothing against it.
#[derive(Debug)]
struct Unavailable(String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Fails if `reading` finds fault with a model. If it can't get the model soon, returns why.
pub async fn inspected<T>(reading: impl Future<Output = Result<T>>) -> Result<Option<String>> {
    Ok(match timeout(Duration::from_secs(10), reading).await {
        Ok(Ok(_)) => None,
        Ok(Err(error)) => Some(error.downcast::<Unavailable>()?.to_string()),
        Err(_) => Some("the Hugging Face Hub didn't answer in time".into()),
    })
}

/// Also returns the commit that it is of, if it is from the Hub.
pub async fn read_config(base: &str, revision: Option<&str>) -> Result<(Json, Option<String>)> {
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
    Ok((json, commit))
}

/// Held in memory, so that they can be saved after the checkpoint that they came from is gone.
pub struct TextFiles(IndexMap<&'static str, String>);

impl TextFiles {
    /// `is_cached` vouches that the Hub has nothing to add, and so needn't be reachable.
    pub async fn fetch(base: &str, revision: Option<&str>, is_cached: bool) -> Result<Self> {
        let hub = (!Path::new(base).is_absolute()).then(|| Hub::new(base, revision)).transpose()?;
        let mut texts = IndexMap::new();
        for name in NAMES {
            let path = match &hub {
                Some(hub) => hub.get_optional(name, is_cached).await?,
                None => Some(Path::new(base).join(name)).filter(|path| path.exists()),
            };
            if let Some(path) = path {
                texts.insert(name, fs::read_to_string(&path).context(path.display().to_string())?);
            }
        }
        Ok(Self(texts))
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        self.0.get(name).map(String::as_str).with_context(|| format!("the model has no {name}"))
    }

    pub fn json(&self, name: &str) -> Result<Json> {
        serde_json::from_str(self.text(name)?).with_context(|| format!("the model's {name} is not JSON"))
    }

    pub fn json_if_present(&self, name: &str) -> Result<Json> {
        if self.0.contains_key(name) { self.json(name) } else { Ok(Json::Null) }
    }

    /// Writes all but the config.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let mut texts = self.0.iter().filter(|(name, _)| **name != CONFIG);
        Ok(texts.try_for_each(|(name, text)| fs::write(folder.join(name), text))?)
    }
}
