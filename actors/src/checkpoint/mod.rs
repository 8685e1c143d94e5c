//! Checkpoints: the moment after a commit, on disk.

mod best;
mod changes;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, value::RawValue};
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::changes::differences;
pub use self::changes::resume_advice;
use crate::{
    data::Fingerprint,
    model::{Digests, digests},
    run_folder::{CHECKPOINTS, FORMAT_VERSION, Format, MODEL, replace_file},
    scenario::Scope,
    types::{Bank, History, Metrics, Stores},
};

const STATE: &str = "state.json";
const PARTIAL: &str = "partial";

/// All of a run's state but the models'. Randomness is derived from the seed and the step, so it needs none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub step: u64,
    pub position: Position,
    pub stores: Stores,
    /// The stores' tasks, under the same keys.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub banks: IndexMap<String, IndexMap<String, Bank>>,
    /// The trained models, each with its policy version.
    pub versions: IndexMap<String, u64>,
    /// The commit of each model that came from the Hub.
    #[serde(default)]
    pub revisions: IndexMap<String, String>,
    /// The step and the `eval.best` metric of the best checkpoint so far.
    pub best: Option<(u64, f64)>,
    /// The metrics of the last step, if they still wait for its evaluation.
    pub(crate) unevaluated: Option<Metrics>,
    /// By store, then by pool.
    pub(crate) histories: IndexMap<String, IndexMap<String, History>>,
    /// The time on the run's clock.
    pub(crate) elapsed: Duration,
    /// The trace keeps the steps that are multiples of this.
    pub(crate) trace_stride: u64,
    pub(crate) log_lengths: IndexMap<String, u64>,
    pub(crate) data: Fingerprint,
    pub(crate) scenario: Json,
    /// A digest of each file that a node reads. The first release kept none.
    #[serde(default)]
    pub(crate) node_files: BTreeMap<String, u64>,
}

impl State {
    /// Which tasks shared each of a store's pools.
    pub fn scope_of(&self, store: &str) -> Result<Scope> {
        Ok(Option::deserialize(&self.scenario["stores"][store]["scope"])?.unwrap_or_default())
    }
}

/// How far the run has got through its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub epoch: u64,
    pub visited: usize,
}

/// What `state.json` holds.
#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    format_version: u64,
    /// Of the text of `state`.
    digest: String,
    /// By path within the checkpoint.
    files: Digests,
    #[serde(borrow)]
    state: &'a RawValue,
}

pub struct Checkpoints {
    folder: PathBuf,
}

impl Checkpoints {
    pub fn of_run(run_folder: &Path) -> Self {
        Self { folder: run_folder.join(CHECKPOINTS) }
    }

    /// The steps that have a whole checkpoint, in order.
    pub fn steps(&self) -> Vec<u64> {
        let step = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok();
        let mut steps: Vec<u64> = fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(step).collect();
        steps.sort_unstable();
        steps
    }

    /// The last of them that is no later than `step`.
    pub fn as_of(&self, step: u64) -> Option<u64> {
        self.steps().into_iter().rfind(|&saved| saved <= step)
    }

    pub fn latest(&self) -> Result<Option<State>> {
        self.steps().last().map(|&step| self.read(step)).transpose()
    }

    pub fn read(&self, step: u64) -> Result<State> {
        let (state, _) =
            self.open(step).with_context(|| format!("can't read the checkpoint {}", self.path(step).display()))?;
        Ok(state)
    }

    /// Reads every file of a checkpoint, and fails if any has changed.
    pub fn verify(&self, step: u64) -> Result<()> {
        self.verify_share(step, |_| true)
    }

    /// The same for the files whose numbers this rank `owns`.
    pub(crate) fn verify_share(&self, step: u64, owns: impl Fn(usize) -> bool) -> Result<()> {
        let verified = self.open(step).and_then(|(_, files)| {
            let own = files.into_iter().enumerate().filter(|(n, _)| owns(*n));
            digests::verify(&self.path(step), own.map(|(_, file)| file))
        });
        verified.with_context(|| format!("the checkpoint {} can't be used", self.path(step).display()))
    }

    /// If the last of `steps` is damaged, the error offers the newest that is whole.
    pub(crate) fn verify_latest(&self, steps: &[u64], verify: impl Fn(u64) -> Result<()>) -> Result<()> {
        let Some(Err(damage)) = steps.last().map(|&step| verify(step)) else { return Ok(()) };
        match steps.iter().rev().skip(1).find(|&&step| verify(step).is_ok()) {
            Some(whole) => bail!(
                "{damage:#}\nThat of step {whole} is whole. To go on from it, move the later ones out of {}, and resume again",
                self.folder.display()
            ),
            None => Err(damage),
        }
    }

    fn open(&self, step: u64) -> Result<(State, Digests)> {
        let text = fs::read_to_string(self.path(step).join(STATE)).context(STATE)?;
        Format::check(&text).context(STATE)?;
        let sealed: Sealed = serde_json::from_str(&text).context(STATE)?;
        ensure!(sealed.digest == digest(sealed.state), "{STATE} has changed since it was written");
        Ok((serde_json::from_str(sealed.state.get())?, sealed.files))
    }

    pub(crate) fn model_folder(&self, step: u64, model: &str) -> PathBuf {
        self.path(step).join(model)
    }

    /// Where the models save themselves, each under its name. No two steps share it, since another machine's cache of a
    /// network file system may still take the name to the folder that has been renamed.
    pub(crate) fn partial(&self, step: u64) -> PathBuf {
        self.folder.join(PARTIAL).join(step.to_string())
    }

    pub(crate) fn begin(&self, step: u64) -> Result<PathBuf> {
        fresh_folder(self.folder.join(PARTIAL))?;
        fresh_folder(self.partial(step))
    }

    /// Makes what was begun the checkpoint of `state.step`. Only once that is safe do old ones go: all but the `latest`
    /// few, the best that the last two know of, and the one as of each `pinned` step. `written` has the files that are
    /// already hashed and durable, by their paths within it.
    pub(crate) fn finish(&self, state: &State, mut written: Digests, latest: usize, pinned: &[u64]) -> Result<()> {
        let (begun, before) = (self.partial(state.step), self.latest().ok().flatten().filter(|_| latest > 1));
        digests::seal(&begun, &begun, &mut written)?;
        write_state(&begun, state, written)?;
        fs::rename(&begun, self.path(state.step))?;
        File::open(&self.folder)?.sync_all()?;
        let best = before.iter().chain([state]).filter_map(|by| Some(by.best?.0));
        let needed = Vec::from_iter(best.chain(pinned.iter().filter_map(|&step| self.as_of(step))));
        for step in self.steps().into_iter().rev().skip(latest).filter(|step| !needed.contains(step)) {
            // Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
            fs::rename(self.path(step), self.partial(step))?;
        }
        Ok(fs::remove_dir_all(self.folder.join(PARTIAL))?)
    }

    /// Rewrites the state of a step that already has a checkpoint, whose weights still hold.
    pub(crate) fn amend(&self, state: &State) -> Result<()> {
        write_state(&self.path(state.step), state, self.open(state.step)?.1)
    }

    /// Where a checkpoint has a model as `transformers` or `peft` reads it.
    pub fn weights(&self, step: u64, model: &str) -> PathBuf {
        self.model_folder(step, model).join(MODEL)
    }

    /// Copies a checkpoint's model to `out`, replacing what is there. Several models get a folder each.
    /// Returns whether there was any.
    pub fn export(&self, state: &State, out: &Path) -> Result<bool> {
        let exported = |name| (name, self.weights(state.step, name));
        let models: Vec<_> =
            state.versions.keys().map(|name| exported(name.as_str())).filter(|(_, from)| from.is_dir()).collect();
        let Some(name) = out.file_name().filter(|_| !models.is_empty()) else { return Ok(false) };
        let partial = fresh_folder(out.with_file_name(format!(".{}.partial", name.display())))?;
        let copy = || {
            for (name, from) in &models {
                let to = if models.len() == 1 { partial.clone() } else { fresh_folder(partial.join(name))? };
                copy_files(from, &to)?;
            }
            if out.exists() {
                fs::remove_dir_all(out)?;
            }
            anyhow::Ok(fs::rename(&partial, out)?)
        };
        // On a full disk, half a copy would keep it full.
        let copied = copy().inspect_err(|_| _ = fs::remove_dir_all(&partial));
        copied.with_context(|| format!("can't write {}", out.display()))?;
        Ok(true)
    }

    fn path(&self, step: u64) -> PathBuf {
        self.folder.join(format!("step-{step:06}"))
    }
}

fn digest(state: &RawValue) -> String {
    format!("{:016x}", xxh3_64(state.get().as_bytes()))
}

fn write_state(folder: &Path, state: &State, files: Digests) -> Result<()> {
    let state = &*serde_json::value::to_raw_value(state)?;
    let sealed = Sealed { format_version: FORMAT_VERSION, digest: digest(state), files, state };
    replace_file(&folder.join(STATE), &serde_json::to_vec(&sealed)?)?;
    Ok(File::open(folder)?.sync_all()?)
}

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    for file in fs::read_dir(from)? {
        let path = file?.path();
        let copied = fs::copy(&path, to.join(path.file_name().unwrap_or_default()));
        copied.with_context(|| format!("can't copy {}", path.display()))?;
    }
    Ok(())
}

fn fresh_folder(path: PathBuf) -> Result<PathBuf> {
    if path.exists() {
        fs::remove_dir_all(&path)?;
    }
    fs::create_dir_all(&path).with_context(|| format!("can't create {}", path.display()))?;
    Ok(path)
}
