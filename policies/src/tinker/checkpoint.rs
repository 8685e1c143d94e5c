//! A checkpoint of a model on a server: its weights, downloaded, and a note of where the server has its whole state.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use flate2::bufread::GzDecoder;
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::trainer::Trainer;
use crate::text::TextFiles;

const NOTE: &str = "tinker.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// A run keeps two checkpoints to resume from, and drops the older only once a third is whole.
const KEPT_STATES: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub base_model: String,
    /// 0 if all the weights are trained.
    pub rank: u16,
    /// The paths of this run's states on the server. The last is this checkpoint's.
    pub states: Vec<String>,
}

impl Note {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(NOTE);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        (folder.is_absolute() && path.exists()).then(read).transpose().with_context(|| path.display().to_string())
    }

    /// Writes the model to `folder`, and returns the note that is in it.
    pub async fn save(mut self, trainer: &Trainer, texts: &TextFiles, folder: &Path) -> Result<Self> {
        self.states.push(trainer.save().await?);
        let (archive, to) = (trainer.download().await?, folder.to_owned());
        fs::create_dir_all(folder)?;
        tokio::task::spawn_blocking(move || unpack(archive, &to)).await?.context("can't unpack the weights")?;
        if folder.join(ADAPTER_CONFIG).exists() {
            complete_adapter_config(folder, &self.base_model)?;
        }
        texts.write(folder)?;
        for old in self.states.drain(..self.states.len().saturating_sub(KEPT_STATES)) {
            trainer.delete(&old).await;
        }
        fs::write(folder.join(NOTE), serde_json::to_string_pretty(&self)?)?;
        Ok(self)
    }
}

/// Takes only plain files, and only their last names, so that nothing lands outside `folder`.
fn unpack(mut archive: File, folder: &Path) -> Result<()> {
    archive.rewind()?;
    let mut archive = BufReader::new(archive);
    // SkyRL's JAX backend compresses, and the others don't.
    let is_gzip = archive.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let archive: Box<dyn Read> = if is_gzip { Box::new(GzDecoder::new(archive)) } else { Box::new(archive) };
    let mut has_weights = false;
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(name) = path.file_name().filter(|_| entry.header().entry_type().is_file()) {
            io::copy(&mut entry, &mut File::create_new(folder.join(name))?)?;
            has_weights |= path.extension().is_some_and(|extension| extension == "safetensors");
        }
    }
    ensure!(has_weights, "the server's archive has no safetensors file");
    Ok(())
}

/// With no `target_modules`, peft would load only the adapters that it takes to be usual.
fn complete_adapter_config(folder: &Path, base_model: &str) -> Result<()> {
    let mut config: Json = serde_json::from_slice(&fs::read(folder.join(ADAPTER_CONFIG))?)?;
    ensure!(config.is_object(), "the server's {ADAPTER_CONFIG} is no object");
    if config["target_modules"].is_null() {
        let adapters = fs::read(folder.join("adapter_model.safetensors"))?;
        let names = SafeTensors::read_metadata(&adapters)?.1.offset_keys();
        let modules = names.iter().filter_map(|name| name.split_once(".lora_A")?.0.rsplit('.').next());
        config["target_modules"] = json!(BTreeSet::from_iter(modules));
    }
    (config["task_type"], config["base_model_name_or_path"]) = ("CAUSAL_LM".into(), base_model.into());
    Ok(fs::write(folder.join(ADAPTER_CONFIG), serde_json::to_string_pretty(&config)?)?)
}
