//! Datasets on the Hugging Face Hub, through the cache that its Python libraries use.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use hf_hub::{HFClient, repository::RepoTreeEntry};

use super::{HUB, container::is_data_file, splits::files_of_split};

/// The address and the local copy of each file that `address` stands for.
pub(super) fn fetch(address: &str) -> Result<Vec<(String, PathBuf)>> {
    let usage = "expected hf://datasets/OWNER/NAME/FILE, or hf://datasets/OWNER/NAME[/FOLDER]:SPLIT";
    let rest = address.strip_prefix(HUB).and_then(|rest| rest.strip_prefix("datasets/")).context(usage)?;
    let (rest, split) = rest.rsplit_once(':').filter(|_| !is_data_file(rest)).unwrap_or((rest, "train"));
    let mut parts = rest.splitn(3, '/');
    let (owner, dataset) = parts.next().zip(parts.next()).context(usage)?;
    let (name, revision) = dataset.split_once('@').unwrap_or((dataset, "main"));
    let path = parts.next().unwrap_or_default();
    ensure!(rest.split('/').all(|part| part != "..") && !owner.is_empty() && !name.is_empty(), usage);

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let repository = HFClient::builder().retry_max_attempts(2).build()?.dataset(owner, name);
        let files = if is_data_file(path) {
            vec![path.to_owned()]
        } else {
            let listing = repository.list_tree().revision(revision).recursive(true).send()?;
            let entries: Vec<_> = listing.try_collect().await.context("can't list the dataset's files")?;
            let files = entries.into_iter().filter_map(|entry| match entry {
                RepoTreeEntry::File { path, .. } => Some(path),
                RepoTreeEntry::Directory { .. } => None,
            });
            files_of_split(files.filter(|file| is_data_file(file) && Path::new(file).starts_with(path)), split)?
        };
        let mut fetched = Vec::new();
        for file in files {
            let copy = repository.download_file().filename(&file).revision(revision).send().await;
            let copy = copy.with_context(|| format!("can't download {file}"))?;
            fetched.push((format!("{HUB}datasets/{owner}/{dataset}/{file}"), copy));
        }
        Ok(fetched)
    })
}
