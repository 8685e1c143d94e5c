//! Datasets on the Hugging Face Hub, through the cache that its Python libraries use.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use hf_hub::{HFClient, HFRepository, RepoTypeDataset, repository::RepoTreeEntry};

use super::{HUB, container::is_data_file, splits::files_of_split};
use crate::data::hub_is_offline;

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
        let (client, is_offline) = (HFClient::builder().retry_max_attempts(2).build()?, hub_is_offline());
        let repository = client.dataset(owner, name);
        let files = if is_data_file(path) {
            vec![path.to_owned()]
        } else {
            // The cache alone can't tell whether it has all of a split, so the listing is kept beside it.
            let kept = format!("datasets--{owner}--{name}/rubrium-{}.json", revision.replace('/', "--"));
            let kept = client.cache_dir().join(kept);
            let files = if is_offline { read_listing(&kept)? } else { list(&repository, revision, &kept).await? };
            files_of_split(
                files.into_iter().filter(|file| is_data_file(file) && Path::new(file).starts_with(path)),
                split,
            )?
        };
        let mut fetched = Vec::new();
        for file in files {
            let copy =
                repository.download_file().filename(&file).revision(revision).local_files_only(is_offline).send().await;
            let copy = copy.with_context(|| match is_offline {
                true => format!("{file} is not in the cache, and HF_HUB_OFFLINE is set"),
                false => format!("can't download {file}"),
            })?;
            fetched.push((format!("{HUB}datasets/{owner}/{dataset}/{file}"), copy));
        }
        Ok(fetched)
    })
}

async fn list(repository: &HFRepository<RepoTypeDataset>, revision: &str, kept: &Path) -> Result<Vec<String>> {
    let listing = repository.list_tree().revision(revision).recursive(true).send()?;
    let entries: Vec<_> = listing.try_collect().await.context("can't list the dataset's files")?;
    let files = Vec::from_iter(entries.into_iter().filter_map(|entry| match entry {
        RepoTreeEntry::File { path, .. } => Some(path),
        RepoTreeEntry::Directory { .. } => None,
    }));
    // A cache that can't be written to still serves while the Hub does.
    let text = serde_json::to_vec(&files)?;
    _ = fs::create_dir_all(kept.with_file_name("")).and_then(|()| fs::write(kept, text));
    Ok(files)
}

fn read_listing(kept: &Path) -> Result<Vec<String>> {
    let files = fs::read(kept).ok().and_then(|text| serde_json::from_slice(&text).ok());
    files.context("HF_HUB_OFFLINE is set, and the dataset's files have never been listed; load it once without that")
}
