//! Checkpoints: the moment after a commit, on disk.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{
    Metrics,
    driver::Position,
    run_folder::replace_file,
    store::{History, Stores},
};

const FORMAT_VERSION: u64 = 1;
const STATE: &str = "state.json";

/// All of a run's state but the models'. Randomness is derived from the seed and the step, so it needs none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub step: u64,
    pub position: Position,
    pub stores: Stores,
    /// The trained models, each with its policy version.
    pub versions: IndexMap<String, u64>,
    /// The step and the `eval/score` of the best checkpoint so far.
    pub best: Option<(u64, f64)>,
    /// The metrics of the last step, if they still wait for its evaluation.
    #[serde(default)]
    pub(crate) unevaluated: Option<Metrics>,
    /// By store, then by task id.
    #[serde(default)]
    pub(crate) histories: IndexMap<String, IndexMap<String, History>>,
    /// The time on the run's clock.
    #[serde(default)]
    pub(crate) elapsed: Duration,
    /// The trace keeps the steps that are multiples of this.
    #[serde(default)]
    pub(crate) trace_stride: u64,
    pub(crate) log_lengths: IndexMap<String, u64>,
    pub(crate) data_fingerprint: String,
    pub(crate) scenario: Json,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format_version: u64,
    #[serde(flatten)]
    state: T,
}

pub struct Checkpoints {
    folder: PathBuf,
}

impl Checkpoints {
    pub fn of_run(run_folder: &Path) -> Self {
        Self { folder: run_folder.join("checkpoints") }
    }

    /// The steps that have a whole checkpoint, in order.
    pub fn steps(&self) -> Vec<u64> {
        let step = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok();
        let mut steps: Vec<u64> = fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(step).collect();
        steps.sort_unstable();
        steps
    }

    pub fn latest(&self) -> Result<Option<State>> {
        self.steps().last().map(|&step| self.read(step)).transpose()
    }

    pub fn read(&self, step: u64) -> Result<State> {
        let path = self.path(step).join(STATE);
        let read = || {
            let Versioned::<Json> { format_version, state } = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(format_version <= FORMAT_VERSION, "it has format {format_version}, which needs a newer Rubrium");
            Ok(State::deserialize(state)?)
        };
        read().with_context(|| format!("can't read the checkpoint {}", path.display()))
    }

    pub(crate) fn model_folder(&self, step: u64, model: &str) -> PathBuf {
        self.path(step).join(model)
    }

    /// An empty folder for the models to save themselves in, each under its name.
    pub(crate) fn begin(&self) -> Result<PathBuf> {
        fresh_folder(self.folder.join("partial"))
    }

    /// Makes what was begun the checkpoint of `state.step`. Only once that is safe do all but it and the best go.
    pub(crate) fn finish(&self, begun: &Path, state: &State) -> Result<()> {
        write_state(begun, state)?;
        sync_tree(begun)?;
        fs::rename(begun, self.path(state.step))?;
        File::open(&self.folder)?.sync_all()?;
        for step in self.steps() {
            if step != state.step && Some(step) != state.best.map(|(best, _)| best) {
                // Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
                fs::rename(self.path(step), begun)?;
                fs::remove_dir_all(begun)?;
            }
        }
        Ok(())
    }

    /// Rewrites the state of a step that already has a checkpoint, whose weights still hold.
    pub(crate) fn amend(&self, state: &State) -> Result<()> {
        write_state(&self.path(state.step), state)
    }

    /// Copies a checkpoint's model to `out`, replacing what is there. Several models get a folder each.
    /// Returns whether there was any.
    pub fn export(&self, state: &State, out: &Path) -> Result<bool> {
        let exported = |name| (name, self.model_folder(state.step, name).join("model"));
        let models: Vec<_> =
            state.versions.keys().map(|name| exported(name.as_str())).filter(|(_, from)| from.is_dir()).collect();
        let Some(name) = out.file_name().filter(|_| !models.is_empty()) else { return Ok(false) };
        let partial = fresh_folder(out.with_file_name(format!(".{}.partial", name.display())))?;
        for (name, from) in &models {
            let to = if models.len() == 1 { partial.clone() } else { fresh_folder(partial.join(name))? };
            for file in fs::read_dir(from)? {
                let file = file?;
                fs::copy(file.path(), to.join(file.file_name()))?;
            }
        }
        if out.exists() {
            fs::remove_dir_all(out)?;
        }
        fs::rename(partial, out)?;
        Ok(true)
    }

    fn path(&self, step: u64) -> PathBuf {
        self.folder.join(format!("step-{step:06}"))
    }
}

fn write_state(folder: &Path, state: &State) -> Result<()> {
    replace_file(&folder.join(STATE), &serde_json::to_vec(&Versioned { format_version: FORMAT_VERSION, state })?)
}

fn fresh_folder(path: PathBuf) -> Result<PathBuf> {
    if path.exists() {
        fs::remove_dir_all(&path)?;
    }
    fs::create_dir_all(&path).with_context(|| format!("can't create {}", path.display()))?;
    Ok(path)
}

fn sync_tree(path: &Path) -> Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            sync_tree(&entry?.path())?;
        }
    }
    Ok(File::open(path)?.sync_all()?)
}

/// The keys in which two scenarios differ, but for those that a resumed run may change.
pub(crate) fn differences(then: &Json, now: &Json, path: &str) -> Vec<String> {
    // The data may move, since it is compared by its content.
    const MAY_CHANGE: [&str; 8] = [
        "run.steps",
        "run.epochs",
        "run.checkpoint_every",
        "run.max_dropped",
        "run.max_cost",
        "run.data",
        "eval.data",
        "eval.every",
    ];
    // How a served model is reached, and what it costs, don't change what it says.
    const MODEL_MAY_CHANGE: [&str; 9] = [
        "url",
        "key_env",
        "concurrency",
        "requests_per_minute",
        "tokens_per_minute",
        "timeout",
        "retries",
        "price",
        "cache",
    ];
    let keys: Vec<&str> = path.split('.').collect();
    let is_access = matches!(keys[..], ["models", _, key] if MODEL_MAY_CHANGE.contains(&key));
    if then == now || is_access || MAY_CHANGE.contains(&path) {
        return Vec::new();
    }
    let mut keys: Vec<&String> =
        [then, now].into_iter().filter_map(Json::as_object).flat_map(|table| table.keys()).collect();
    keys.sort();
    keys.dedup();
    if keys.is_empty() {
        return vec![path.into()];
    }
    keys.into_iter()
        .flat_map(|key| differences(&then[key], &now[key], format!("{path}.{key}").trim_start_matches('.')))
        .collect()
}
