//! Finds the runs in the folders given, and groups those that differ only in their seeds.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rubrium_actors::run_folder::{METRICS, SCENARIO};
use serde_json::Value as Json;

use crate::sweep::{Manifest, phases_in};

/// Enough for a folder of sweeps whose runs have phases.
const MOST_DEPTH: usize = 3;

pub struct FoundRun {
    pub folder: PathBuf,
    pub name: String,
    pub group: String,
    /// Not checked, since this program may lack its roles.
    pub scenario: Json,
    pub scenario_text: String,
}

pub struct FoundSweep {
    pub folder: PathBuf,
    pub name: String,
    pub manifest: Manifest,
}

#[derive(Default)]
pub struct Sources {
    pub runs: Vec<FoundRun>,
    pub sweeps: Vec<FoundSweep>,
    seen: HashSet<PathBuf>,
}

pub fn find(folders: &[PathBuf]) -> Result<Sources> {
    let mut search = Sources::default();
    for folder in folders {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        let is_ambiguous = folders.iter().any(|other| other != folder && name(other) == name(folder));
        let shown = if is_ambiguous { folder.display().to_string() } else { name(folder) };
        let prefix = if folders.len() == 1 && !is_run(folder) { "" } else { &shown };
        let is_found = search.look(folder, prefix, None, 0)?;
        ensure!(is_found, "{} holds no run: none has a {SCENARIO} and a {METRICS}", folder.display());
    }
    Ok(search)
}

/// The last part of a folder's path.
pub fn name(folder: &Path) -> String {
    let whole = fs::canonicalize(folder).unwrap_or_else(|_| folder.into());
    whole.file_name().unwrap_or(whole.as_os_str()).display().to_string()
}

fn is_run(folder: &Path) -> bool {
    folder.join(SCENARIO).is_file() && folder.join(METRICS).is_file()
}

fn join(prefix: &str, name: &str) -> String {
    if prefix.is_empty() { name.into() } else { format!("{prefix}/{name}") }
}

impl Sources {
    /// A sweep names its own groups. Returns whether there was a run.
    fn look(&mut self, folder: &Path, shown: &str, group: Option<&str>, depth: usize) -> Result<bool> {
        if is_run(folder) {
            if self.seen.insert(fs::canonicalize(folder)?) {
                self.add(folder, shown, group)?;
            }
            return Ok(true);
        }
        let mut is_found = false;
        if let Some(manifest) = Manifest::read(folder)? {
            for run in &manifest.runs {
                let group = join(shown, &run.label);
                let shown = format!("{group}, seed {}", run.seed);
                is_found |= self.look(&folder.join(&run.folder), &shown, Some(&group), depth + 1)?;
            }
            if self.seen.insert(fs::canonicalize(folder)?) {
                self.sweeps.push(FoundSweep { folder: folder.into(), name: shown.into(), manifest });
            }
        } else if depth < MOST_DEPTH && folder.is_dir() {
            let entries = fs::read_dir(folder).with_context(|| format!("can't read {}", folder.display()))?;
            let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
            // Phases come in the order that they ran in.
            let phases = phases_in(folder);
            names.sort_by_key(|name| (phases.iter().position(|phase| name == phase.as_str()), name.clone()));
            for name in names {
                let (inner, name) = (folder.join(&name), name.to_string_lossy());
                let group = group.map(|group| join(group, &name));
                is_found |= self.look(&inner, &join(shown, &name), group.as_deref(), depth + 1)?;
            }
        }
        Ok(is_found)
    }

    fn add(&mut self, folder: &Path, name: &str, group: Option<&str>) -> Result<()> {
        let path = folder.join(SCENARIO);
        let scenario_text = fs::read_to_string(&path).with_context(|| format!("can't read {}", path.display()))?;
        let scenario = toml::from_str(&scenario_text).with_context(|| format!("{} is not TOML", path.display()))?;
        let sibling = || self.runs.iter().find(|other| differ_only_in_seed(&other.scenario, &scenario));
        let group = group.or_else(|| Some(&sibling()?.group)).unwrap_or(name).to_owned();
        self.runs.push(FoundRun { folder: folder.into(), name: name.into(), group, scenario, scenario_text });
        Ok(())
    }
}

fn differ_only_in_seed(a: &Json, b: &Json) -> bool {
    let split = |scenario: &Json| {
        let mut rest = scenario.clone();
        let seed = rest.get_mut("run").and_then(Json::as_object_mut).and_then(|run| run.remove("seed"));
        (seed.unwrap_or(0.into()), rest)
    };
    let (a, b) = (split(a), split(b));
    a.0 != b.0 && a.1 == b.1
}
