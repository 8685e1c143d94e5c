//! `rubrium export`: a checkpoint's model, in a folder of its own.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use rubrium_actors::checkpoint::Checkpoints;
use rubrium_policies::torch::merge_adapters;

pub fn export(run: &Path, which: &str, merge: bool, out: &Path) -> Result<String> {
    ensure!(!out.exists(), "{} already exists; choose another --out", out.display());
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
    ensure!(checkpoints.export(&checkpoints.read(step)?, out)?, "the run trained no model that can be exported");
    if merge {
        merge_all(out).inspect_err(|_| _ = fs::remove_dir_all(out))?;
    }
    Ok(format!("step {step} is in {}\n", out.display()))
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
