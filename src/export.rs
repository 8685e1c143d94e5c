//! `rubrium export`: a checkpoint's model, in a folder of its own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rubrium_actors::{checkpoint::Checkpoints, run_folder::PHASES};
use rubrium_policies::torch::merge_adapters;

pub fn export(run: &Path, which: &str, merge: bool, out: &Path) -> Result<String> {
    ensure!(!out.exists(), "{} already exists; choose another --out", out.display());
    let (checkpoints, step, phase) = choose_checkpoint(run, which)?;
    ensure!(checkpoints.export(&checkpoints.read(step)?, out)?, "the run trained no model that can be exported");
    if merge {
        let merged = merge_all(out).inspect_err(|_| _ = fs::remove_dir_all(out));
        merged.with_context(|| format!("can't write {}", out.display()))?;
    }
    let of_phase = phase.as_ref().map(|phase| format!(" of {}", phase.display())).unwrap_or_default();
    Ok(format!("step {step}{of_phase} is in {}\n", out.display()))
}

/// `which` is `last`, `best` or a step's number. Also returns the folder of the phase that it is of, if there are phases.
pub fn choose_checkpoint(run: &Path, which: &str) -> Result<(Checkpoints, u64, Option<PathBuf>)> {
    let phase = last_trained_phase(run)?;
    let run = phase.as_deref().unwrap_or(run);
    let checkpoints = Checkpoints::of_run(run);
    let last = checkpoints.latest()?.with_context(|| format!("{} has no checkpoint", run.display()))?;
    let step = match which {
        "last" => last.step,
        "best" => last.best.context("the run has no held-out scores, so no best checkpoint")?.0,
        step => step.parse().context("--checkpoint must be `last`, `best` or a step's number")?,
    };
    let steps = checkpoints.steps();
    ensure!(steps.contains(&step), "the run has no checkpoint of step {step}, only of {steps:?}");
    checkpoints.verify(step)?;
    Ok((checkpoints, step, phase))
}

/// `None` if the run has no phases.
fn last_trained_phase(run: &Path) -> Result<Option<PathBuf>> {
    let path = run.join(PHASES);
    let Ok(text) = fs::read_to_string(&path) else { return Ok(None) };
    let table: toml::Table = text.parse().with_context(|| format!("can't read {}", path.display()))?;
    let phases = table.get("phases").and_then(toml::Value::as_table).into_iter().flat_map(|phases| phases.keys());
    for folder in phases.rev().map(|phase| run.join(phase)) {
        if Checkpoints::of_run(&folder).latest()?.is_some_and(|state| !state.versions.is_empty()) {
            return Ok(Some(folder));
        }
    }
    bail!("no phase of {} has a checkpoint of a trained model", run.display())
}

/// Several models have a folder each.
fn merge_all(out: &Path) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut merged = false;
    for folder in fs::read_dir(out)?.map(|entry| Ok(entry?.path())).chain([anyhow::Ok(out.into())]).collect::<Vec<_>>()
    {
        merged |= runtime.block_on(merge_adapters(&folder?))?;
    }
    ensure!(merged, "the run trained no adapters, so there is nothing to merge");
    Ok(())
}
