//! Claims a run's folder, and appends to its logs.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use serde::Serialize;

use super::{COST, EPISODES, EVAL, FORMAT, FORMAT_VERSION, Format, METRICS, Reader, SCENARIO, TENSORBOARD, data_file};
use crate::scenario::Scenario;

const LOCK: &str = ".lock";

/// A reader sees the old content or the new, whenever the process dies.
pub(crate) fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let partial = path.with_extension("partial");
    let mut file = File::create(&partial)?;
    file.write_all(content)?;
    file.sync_data()?;
    Ok(fs::rename(partial, path)?)
}

/// A folder must be empty, unless it holds a run, which the file `marker` shows, and that run is being resumed.
/// Returns whether it holds one.
pub fn claim_folder(path: &Path, marker: &str, resume: bool) -> Result<bool> {
    let (shown, holds_run) = (path.display(), path.join(marker).exists());
    fs::create_dir_all(path).with_context(|| format!("can't create {shown}"))?;
    if holds_run {
        ensure!(resume, "{shown} already holds a run; add --resume to go on with it, or choose another --out");
    } else if fs::read_dir(path)?.flatten().any(|entry| entry.file_name() != LOCK) {
        bail!("{shown} is not empty, and is not a run's folder; choose another --out");
    }
    Ok(holds_run)
}

pub(crate) struct Writer {
    pub path: PathBuf,
    logs: IndexMap<String, File>,
    _lock: File,
}

impl Drop for Writer {
    /// A run that never began leaves no folder behind.
    fn drop(&mut self) {
        if !self.path.join(SCENARIO).exists() {
            _ = fs::remove_file(self.path.join(LOCK)).and_then(|()| fs::remove_dir(&self.path));
        }
    }
}

impl Writer {
    pub fn claim(path: &Path, resume: bool) -> Result<Self> {
        let shown = path.display();
        claim_folder(path, SCENARIO, resume)?;
        Reader::open(path)?;
        let lock = File::create(path.join(LOCK)).with_context(|| format!("can't write in {shown}"))?;
        lock.try_lock().with_context(|| format!("another process is using {shown}"))?;
        Ok(Self { path: path.into(), logs: IndexMap::new(), _lock: lock })
    }

    /// Writes the scenario, and cuts each log back to its length at the checkpoint that the run goes on from.
    pub fn begin(&mut self, scenario: &Scenario, log_lengths: &IndexMap<String, u64>) -> Result<()> {
        fs::write(self.path.join(SCENARIO), scenario.resolved.to_toml()?)?;
        replace_file(&self.path.join(FORMAT), &serde_json::to_vec(&Format { format_version: FORMAT_VERSION })?)?;
        let written = scenario.nodes.values().filter_map(|node| node.ports.writes.as_deref().map(data_file));
        for name in [METRICS, EPISODES, EVAL, TENSORBOARD].map(String::from).into_iter().chain(written) {
            let path = self.path.join(&name);
            fs::create_dir_all(path.parent().unwrap_or(&self.path))?;
            let log = File::options().create(true).append(true).open(path)?;
            let length = log_lengths.get(&name).copied().unwrap_or(0);
            ensure!(log.metadata()?.len() >= length, "{name} is shorter than it was at the last checkpoint");
            log.set_len(length)?;
            self.logs.insert(name, log);
        }
        Ok(())
    }

    pub fn append(&mut self, log: &str, line: &impl Serialize) -> Result<()> {
        self.append_bytes(log, (serde_json::to_string(line)? + "\n").as_bytes())
    }

    pub fn append_bytes(&mut self, log: &str, bytes: &[u8]) -> Result<()> {
        self.logs[log].write_all(bytes).with_context(|| format!("can't write {}", self.path.join(log).display()))
    }

    pub fn record_cost(&self, cost: f64) -> Result<()> {
        if cost > 0.0 { replace_file(&self.path.join(COST), format!("{cost}\n").as_bytes()) } else { Ok(()) }
    }

    /// Makes the logs durable, and returns their lengths.
    pub fn sync(&self) -> Result<IndexMap<String, u64>> {
        let sync = |(name, log): (&String, &File)| {
            log.sync_data()?;
            Ok((name.clone(), log.metadata()?.len()))
        };
        self.logs.iter().map(sync).collect()
    }
}
