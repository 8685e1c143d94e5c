//! `rubrium sweep`: runs scenarios × settings × seeds, and tabulates them.

mod compare;
mod interval;
mod manifest;
mod plan;
mod runner;
mod table;
mod variant;

use std::{
    fs,
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use rubrium_actors::Registry;

use self::plan::Plan;
pub(crate) use self::{
    compare::{At, Comparison, Measured},
    manifest::{Manifest, phases_in},
};

const RESULTS: &str = "results.csv";

#[derive(clap::Args)]
pub struct Args {
    /// TOML files, or names of built-in scenarios. The others are compared with the first
    #[arg(required = true, value_name = "SCENARIO")]
    scenarios: Vec<String>,
    /// Try each value of a key, as in --vary run.batch=8,16; several give every combination
    #[arg(long, value_name = "KEY=V1,V2")]
    vary: Vec<String>,
    /// How many seeds each gets, counting up from run.seed
    #[arg(long, value_name = "N", default_value = "3")]
    seeds: NonZeroUsize,
    /// The tasks of every run
    #[arg(long, value_name = "FILE")]
    data: Option<String>,
    /// Override a key in every run; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// A key of metrics.jsonl to tabulate; may be repeated [default: eval/score, and a simulation's true quality]
    #[arg(long = "metric", value_name = "KEY")]
    metrics: Vec<String>,
    /// Where the runs are compared
    #[arg(long, value_enum, default_value_t = At::Steps)]
    at: At,
    /// The sweep's folder. Runs that are already there are kept or resumed
    #[arg(long, value_name = "DIR", default_value = "runs/sweep")]
    out: PathBuf,
    /// Runs at a time [default: one for each core if every model is simulated, or else 1]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Which finished runs keep their episodes, traces and checkpoints [default: first-seed if every model is
    /// simulated, or else all]
    #[arg(long, value_enum)]
    keep: Option<Keep>,
    /// Check everything and list the runs, but start none
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Keep {
    All,
    FirstSeed,
    None,
}

pub fn run(args: Args, registry: &Registry) -> Result<String> {
    let plan = Plan::new(&args, registry)?;
    if args.dry_run {
        return Ok(table::of_plan(&plan, &args.out));
    }
    let _lock = manifest::claim(&args.out)?;
    let mut manifest = Manifest::of(&plan, &args.metrics);
    manifest.write(&args.out)?;
    // An earlier command's table must not pass for this one's.
    _ = fs::remove_file(args.out.join(RESULTS));

    let failures = runner::run_all(&plan, &args)?;
    let measured = Measured::read(&args.out, &manifest, &args.metrics);
    let compared = measured.and_then(|measured| measured.check().map(|()| measured.compare(args.at)));
    let tabulated = compared.and_then(|comparisons| {
        let path = args.out.join(RESULTS);
        table::write_csv(&path, &plan, &comparisons).with_context(|| format!("can't write {}", path.display()))?;
        manifest.comparisons = comparisons;
        manifest.write(&args.out)?;
        Ok(format!("{}The table is also in {}.\n", table::of_results(&manifest.comparisons), path.display()))
    });
    if failures.is_empty() {
        return tabulated;
    }
    _ = io::stdout().write_all(tabulated.unwrap_or_default().as_bytes());
    bail!(
        "{} of {} runs failed, and are not in the table. The same command tries them again.\n{}",
        failures.len(),
        manifest.runs.len(),
        failures.join("\n")
    )
}
