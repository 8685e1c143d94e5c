//! A scenario with a value for each varied key: checked, and with a folder that only its own results can be in.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    ops::Range,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result, ensure};
use rubrium_actors::{
    OptionKind, Registry,
    data::Dataset,
    scenario::{Declarations, Resolved, Scenario, digest_of_file, imported_files},
};
use serde_json::Value as Json;
use xxhash_rust::xxh3::Xxh3;

use super::Args;
use crate::run::stages;

pub const DONE: &str = "done";

pub struct Variant {
    pub scenario: String,
    pub values: Vec<String>,
    pub label: String,
    /// Within the sweep's.
    pub folder: String,
    pub toml: String,
    pub seeds: Range<u64>,
    pub is_simulated: bool,
    pub evaluates: bool,
    /// Its nodes and its models, which metrics are named after.
    pub names: Vec<String>,
    /// One that is empty, if it has none.
    phases: Vec<String>,
}

/// `varied` is each key with its value.
pub fn label(scenario: &str, varied: &[(&str, &str)], args: &Args) -> String {
    let named = (args.scenarios.len() > 1 || varied.is_empty()).then(|| scenario.to_owned());
    named.into_iter().chain(settings(varied)).collect::<Vec<_>>().join(" ")
}

fn settings(varied: &[(&str, &str)]) -> impl Iterator<Item = String> {
    varied.iter().map(|(key, value)| format!("{key}={value}"))
}

impl Variant {
    pub fn new(scenario: &str, varied: &[(&str, &str)], args: &Args, registry: &Registry) -> Result<Self> {
        let data = args.data.as_deref().map(Resolved::data_setting);
        let settings: Vec<String> = args.settings.iter().cloned().chain(data).chain(settings(varied)).collect();
        let resolved = Resolved::load(scenario, &settings, registry)?;
        // Any folder would do, so long as it is always the same.
        let stages = stages(&resolved, Path::new("/run"), registry)?;

        let mut hasher = Xxh3::new();
        hasher.update(format!("{:?}{varied:?}", scenario.trim_start_matches("./")).as_bytes());
        for stage in &stages {
            let table = &stage.scenario.resolved.table;
            hasher.update(format!("{:?}", stage.phase).as_bytes());
            hash_scenario(table, &mut Vec::new(), &stage.scenario.declarations, &mut hasher)?;
            let tasks = match stage.awaits_data {
                true => format!("{}{}", table["run"]["data"], table["eval"]["data"]),
                false => fingerprint(&stage.scenario, registry)?,
            };
            hasher.update(tasks.as_bytes());
        }
        let values: Vec<String> = varied.iter().map(|(_, value)| value.to_string()).collect();
        let readable = [std::slice::from_ref(&resolved.name), &values].concat().join("_");
        let readable = readable.replace(|c: char| !c.is_ascii_alphanumeric() && !"+-._".contains(c), "_");

        let scenarios = || stages.iter().map(|stage| &stage.scenario);
        let mut models = scenarios().flat_map(|scenario| scenario.models.values()).peekable();
        let first_seed = stages[0].scenario.run.seed;
        Ok(Self {
            scenario: scenario.into(),
            values,
            label: label(scenario, varied, args),
            folder: format!("{readable:.80}-{:012x}", hasher.digest() >> 16),
            toml: resolved.to_toml()?,
            seeds: first_seed..first_seed + args.seeds.get() as u64,
            is_simulated: models.peek().is_some() && models.all(|model| model.policy.is_simulated()),
            evaluates: scenarios().any(|scenario| scenario.eval.is_some()),
            names: scenarios()
                .flat_map(|scenario| scenario.nodes.keys().chain(scenario.models.keys()))
                .cloned()
                .collect(),
            phases: stages.iter().map(|stage| stage.phase.clone().unwrap_or_default()).collect(),
        })
    }

    /// Within the sweep's folder.
    pub fn run_folder(&self, seed: u64) -> String {
        format!("{}/seed-{seed}", self.folder)
    }

    /// The folders that hold a run's logs, in order: its phases', or else its own.
    pub fn log_folders(&self, sweep: &Path, seed: u64) -> Vec<PathBuf> {
        self.phases.iter().map(|phase| sweep.join(self.run_folder(seed)).join(phase)).collect()
    }

    /// The file whose presence says that a run has finished.
    pub fn done_mark(&self, sweep: &Path, seed: u64) -> PathBuf {
        sweep.join(self.run_folder(seed)).join(DONE)
    }

    pub fn finished_seeds(&self, sweep: &Path) -> impl Iterator<Item = u64> {
        self.seeds.clone().filter(move |&seed| self.done_mark(sweep, seed).exists())
    }
}

fn fingerprint(scenario: &Scenario, registry: &Registry) -> Result<String> {
    let paths = scenario.run.data.iter().chain(scenario.eval.iter().flat_map(|eval| &eval.data));
    for path in paths.filter(|path| Path::new(path).exists()) {
        ensure!(Path::new(path).is_file(), "each run reads {path} for itself, so it must be a plain file");
    }
    let data = Dataset::load(scenario, registry)?;
    let tasks = if scenario.has_steps() { &data.train } else { &data.held_out };
    ensure!(!tasks.is_empty(), "there are no tasks: give --data FILE, or set run.data");
    Ok(serde_json::to_string(&data.fingerprint())?)
}

/// Takes in all that bears on a run's results, with the content of the files that its roles read.
fn hash_scenario<'a>(
    json: &'a Json,
    place: &mut Vec<&'a str>,
    declarations: &Declarations,
    hasher: &mut Xxh3,
) -> Result<()> {
    let kinds: Vec<OptionKind> = declarations.kinds(place).collect();
    // What a path holds counts, unless a run may do without it, as with a cache.
    let is_input = !kinds.is_empty() && kinds.iter().all(|kind| kind.is_path());
    match json {
        _ if place == &["run", "seed"] || kinds.iter().any(|kind| kind.is_operational()) => {}
        Json::String(path) if is_input && Path::new(path).is_file() => {
            let lines = BufReader::new(File::open(path).with_context(|| format!("can't read {path}"))?).split(b'\n');
            for line in lines {
                hasher.update(&line?);
                hasher.update(b"\n");
            }
            for import in imported_files(Path::new(path)) {
                hasher.update(&digest_of_file(&import)?.to_le_bytes());
            }
        }
        Json::String(folder) if is_input && Path::new(folder).is_dir() => {
            hasher.update(format!("{place:?}{json}").as_bytes());
            hash_listing(Path::new(folder), hasher).with_context(|| format!("can't read {folder}"))?;
        }
        Json::Object(table) if !table.is_empty() => {
            // The order of keys is left out, since merely setting one may move it.
            let mut entries: Vec<_> = table.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            for (key, value) in entries {
                place.push(key);
                hash_scenario(value, place, declarations, hasher)?;
                place.pop();
            }
        }
        _ => hasher.update(format!("{place:?}{json}").as_bytes()),
    }
    Ok(())
}

/// Weights are too large to read, so a folder is known by its files' names, sizes and times.
fn hash_listing(folder: &Path, hasher: &mut Xxh3) -> Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    for path in paths.iter().filter(|path| path.is_file()) {
        let file = fs::metadata(path)?;
        let age = file.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        hasher.update(format!("{} {} {}", path.display(), file.len(), age.as_nanos()).as_bytes());
    }
    Ok(())
}
