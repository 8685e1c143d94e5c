//! One model's files on the Hugging Face Hub, through the cache that `transformers` uses.

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result};
use hf_hub::{
    HFClient, HFError, HFRepository, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
    split_id,
};
use rubrium_actors::hub_is_offline;

pub struct Hub {
    repository: HFRepository<RepoTypeModel>,
    /// Asking for a branch could mix two commits' files, and would move the cache's record of that branch.
    revision: String,
}

impl Hub {
    pub fn new(model: &str, revision: Option<&str>) -> Result<Self> {
        let (owner, name) = split_id(model);
        let repository = HFClient::builder().retry_max_attempts(2).build()?.model(owner, name);
        Ok(Self { repository, revision: revision.unwrap_or("main").into() })
    }

    /// The cache keeps each commit's files in a folder named after it.
    pub fn commit_of(file: &Path) -> Option<String> {
        Some(file.parent()?.file_name()?.to_str()?.into())
    }

    pub async fn cached(&self, file: &str) -> Option<PathBuf> {
        self.repository.download_file().filename(file).revision(&self.revision).local_files_only(true).send().await.ok()
    }

    pub async fn get(&self, file: &str) -> Result<PathBuf> {
        self.get_if_present(file).await?.with_context(|| match hub_is_offline() {
            true => format!("{file} is not in the cache, and HF_HUB_OFFLINE is set"),
            false => format!("the model has no {file}"),
        })
    }

    /// If the model `is_cached`, a file that can't be fetched is taken to be absent.
    pub async fn get_optional(&self, file: &str, is_cached: bool) -> Result<Option<PathBuf>> {
        self.get_if_present(file).await.or_else(|error| if is_cached { Ok(None) } else { Err(error) })
    }

    /// A cached file is never fetched again, so a model doesn't change between one run and the next.
    async fn get_if_present(&self, file: &str) -> Result<Option<PathBuf>> {
        let cached = self.cached(file).await;
        if cached.is_some() || hub_is_offline() {
            return Ok(cached);
        }
        let progress = Reporter { file: file.into(), tenths: Mutex::new(0) };
        match self.repository.download_file().filename(file).revision(&self.revision).progress(progress).send().await {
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
