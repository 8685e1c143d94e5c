//! One model's files on the Hugging Face Hub, through the cache that `transformers` uses.

use std::{path::PathBuf, sync::Mutex};

use anyhow::{Context, Result};
use hf_hub::{
    HFClient, HFError, HFRepository, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
    split_id,
};

pub struct Hub(HFRepository<RepoTypeModel>);

impl Hub {
    pub fn new(model: &str) -> Result<Self> {
        let (owner, name) = split_id(model);
        Ok(Self(HFClient::builder().retry_max_attempts(2).build()?.model(owner, name)))
    }

    pub async fn cached(&self, file: &str) -> Option<PathBuf> {
        self.0.download_file().filename(file).local_files_only(true).send().await.ok()
    }

    pub async fn get(&self, file: &str) -> Result<PathBuf> {
        self.get_if_present(file).await?.with_context(|| format!("the model has no {file}"))
    }

    /// A cached file is never fetched again, so a model doesn't change between one run and the next.
    pub async fn get_if_present(&self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(file).await {
            return Ok(Some(path));
        }
        let progress = Reporter { file: file.into(), tenths: Mutex::new(0) };
        match self.0.download_file().filename(file).progress(progress).send().await {
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            found => found.map(Some).with_context(|| format!("can't download {file}")),
        }
    }
}

/// Tells of each tenth of a large download.
struct Reporter {
    file: String,
    tenths: Mutex<u64>,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let (done, total) = match event {
            DownloadEvent::Progress { files } if files.len() == 1 => (files[0].bytes_completed, files[0].total_bytes),
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => (*bytes_completed, *total_bytes),
            _ => return,
        };
        let Ok(mut tenths) = self.tenths.lock() else { return };
        if total >= 100_000_000 && done * 10 / total > *tenths {
            *tenths = done * 10 / total;
            eprintln!("downloading {}: {} of {} MB", self.file, done / 1_000_000, total / 1_000_000);
        }
    }
}
