//! `rubrium criteria`: a run's tasks, each with the criteria that were discovered for it, as a file to edit and train on.

mod found;
mod rows;
mod sheet;

use std::{
    collections::HashSet,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rubrium_actors::{
    Registry,
    data::Dataset,
    run_folder::{PHASES, SCENARIO},
    scenario::{Resolved, Scenario},
};

use self::found::{Discoveries, Which};

#[derive(clap::Args)]
pub struct Args {
    /// A run's folder, or one phase's
    run: PathBuf,
    /// A new file: CSV if its name ends in .csv, and otherwise JSON Lines [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The criteria to add to each task's own
    #[arg(long, value_enum, default_value_t = Which::Current)]
    which: Which,
    /// The run's tasks, if they have moved
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    data: Option<String>,
}

pub fn run(args: Args, registry: &Registry) -> Result<String> {
    if let Some(out) = &args.out {
        ensure!(!out.exists(), "{} already exists; choose another --out", out.display());
    }
    let scenario = scenario_of(&args.run, args.data.as_deref(), registry)?;
    let data = Dataset::load(&scenario, registry).context("can't read the run's tasks; --data may name them")?;
    let discoveries = Discoveries::read(&args.run, &scenario, &data.train)?;
    let mapping = &scenario.resolved.table["run"]["fields"];
    let (mut rows, mut distinct) = (Vec::new(), HashSet::new());
    for task in data.train.iter() {
        let task = task?;
        let found = discoveries.of(&task, args.which);
        distinct.extend(found.iter().map(|one| one.criterion.text.clone()));
        rows.push(rows::Row::new(&task, found, mapping));
    }
    let advice = if args.which == Which::Proposed { "" } else { "; try --which pooled, or --which proposed" };
    ensure!(!distinct.is_empty(), "{} has no discovered criteria to export{advice}", args.run.display());
    if mapping.as_object().is_some_and(|mapping| !mapping.is_empty()) {
        eprintln!("note: these rows have the usual fields, so train on them without run.fields");
    }
    let count = rows.len();
    let is_csv = args.out.as_deref().and_then(Path::extension).is_some_and(|end| end.eq_ignore_ascii_case("csv"));
    let text = if is_csv { sheet::write(rows)? } else { rows.into_iter().map(rows::Row::into_line).collect() };
    let Some(out) = args.out else { return Ok(text) };
    let written = File::create_new(&out).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("can't write {}", out.display()))?;
    Ok(format!("{} has {count} tasks, with {} distinct discovered criteria\n", out.display(), distinct.len()))
}

fn scenario_of(run: &Path, data: Option<&str>, registry: &Registry) -> Result<Scenario> {
    let (shown, path) = (run.display(), run.join(SCENARIO));
    ensure!(!run.join(PHASES).exists(), "{shown} has phases; name the folder of one, as {shown}/PHASE");
    ensure!(path.exists(), "{shown} is not a run's folder, as it has no {SCENARIO}");
    let resolved = Resolved::load(&path.to_string_lossy(), data.map(Resolved::data_setting).as_slice(), registry)?;
    Scenario::check(resolved, registry).with_context(|| path.display().to_string())
}
