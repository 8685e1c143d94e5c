//! `sweep.json`: which runs in a sweep's folder belong to the last command, and what came of them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rubrium_actors::run_folder::PHASES;
use serde::{Deserialize, Serialize};

use super::{Comparison, Plan, variant::DONE};

const MANIFEST: &str = "sweep.json";
const LOCK: &str = "sweep.lock";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub runs: Vec<Listed>,
    /// Those that `--metric` named.
    #[serde(default)]
    pub metrics: Vec<String>,
    /// Empty until the runs have ended.
    pub comparisons: Vec<Comparison>,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub label: String,
    pub seed: u64,
    pub folder: String,
}

impl Listed {
    pub fn is_done(&self, sweep: &Path) -> bool {
        sweep.join(&self.folder).join(DONE).exists()
    }

    /// The folders that hold its logs, in order: its phases', or else its own.
    pub(super) fn log_folders(&self, sweep: &Path) -> Vec<PathBuf> {
        let run = sweep.join(&self.folder);
        let phases: Vec<_> = phases_in(&run).iter().map(|phase| run.join(phase)).collect();
        if phases.is_empty() { vec![run] } else { phases }
    }
}

/// The phases of the run in this folder, if it has any, in the order that they run in.
pub fn phases_in(run: &Path) -> Vec<String> {
    let scenario: Option<toml::Table> = fs::read_to_string(run.join(PHASES)).ok().and_then(|text| text.parse().ok());
    let phases = scenario.as_ref().and_then(|scenario| scenario.get("phases")?.as_table());
    phases.into_iter().flat_map(|phases| phases.keys().cloned()).collect()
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
    pub(super) fn of(plan: &Plan, metrics: &[String]) -> Self {
        let runs = plan.variants.iter().flat_map(|variant| {
            let listed = |seed| Listed { label: variant.label.clone(), seed, folder: variant.run_folder(seed) };
            variant.seeds.clone().map(listed)
        });
        Self { runs: runs.collect(), metrics: metrics.into(), comparisons: Vec::new() }
    }

    /// Each variant's runs.
    pub(super) fn variants(&self) -> impl Iterator<Item = &[Listed]> {
        self.runs.chunk_by(|a, b| Path::new(&a.folder).parent() == Path::new(&b.folder).parent())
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
