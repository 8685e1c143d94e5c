//! `sweep.json`: which runs in a sweep's folder belong to the last command, and what came of them.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Comparison, Plan};

const MANIFEST: &str = "sweep.json";
const LOCK: &str = "sweep.lock";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub runs: Vec<Listed>,
    /// Empty until the runs have ended.
    pub comparisons: Vec<Comparison>,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub label: String,
    pub seed: u64,
    pub folder: String,
}

/// The folder must be empty or a sweep's. It is this process's until the file is dropped.
pub fn claim(folder: &Path) -> Result<File> {
    let shown = folder.display();
    fs::create_dir_all(folder).with_context(|| format!("can't create {shown}"))?;
    let is_ours = folder.join(LOCK).exists() || folder.join(MANIFEST).exists() || fs::read_dir(folder)?.count() == 0;
    ensure!(is_ours, "{shown} is not empty, and is not a sweep's folder; choose another --out");
    let lock = File::create(folder.join(LOCK)).with_context(|| format!("can't write in {shown}"))?;
    lock.try_lock().with_context(|| format!("another sweep is using {shown}"))?;
    Ok(lock)
}

impl Manifest {
    pub(super) fn of(plan: &Plan) -> Self {
        let runs = plan.variants.iter().flat_map(|variant| {
            let listed = |seed| Listed { label: variant.label.clone(), seed, folder: variant.run_folder(seed) };
            variant.seeds.clone().map(listed)
        });
        Self { runs: runs.collect(), comparisons: Vec::new() }
    }

    /// `None` if the folder is not a sweep's.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        path.is_file().then(read).transpose().with_context(|| format!("can't read {}", path.display()))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let (path, partial) = (folder.join(MANIFEST), folder.join("sweep.partial"));
        let written = fs::write(&partial, serde_json::to_vec_pretty(self)?).and_then(|()| fs::rename(partial, &path));
        written.with_context(|| format!("can't write {}", path.display()))
    }
}
