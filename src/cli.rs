//! The command line.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use rubrium_actors::{
    Registry,
    checkpoint::Checkpoints,
    scenario::{Resolved, builtin_files},
};
use rubrium_roles::checks::CATALOGUE;

use crate::{dry_run, grade, report, run, signals, sweep, telemetry};

/// Trains language models with rubrics as rewards, and lets the rubrics evolve with the model
#[derive(Parser)]
#[command(name = "rubrium", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train or evaluate, as the scenario's graph says
    Run {
        #[command(flatten)]
        scenario: ScenarioArgs,
        /// The run's folder [default: runs/NAME, numbered if that is taken]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Go on from the last checkpoint, or start afresh if there is none
        #[arg(long)]
        resume: bool,
        /// Run one episode and keep nothing: show its prompts and verdicts, and project the run's time and cost
        #[arg(long)]
        dry_run: bool,
    },
    /// Score a file of responses: a JSON line for each task, and the benchmark's figures on standard error
    Grade(grade::Args),
    /// Report every fault in a scenario and its data, without loading a model
    Validate(ScenarioArgs),
    /// Draw a scenario's wiring
    Graph {
        #[command(flatten)]
        scenario: ScenarioArgs,
        #[arg(long, value_enum, default_value_t = Drawing::Mermaid)]
        format: Drawing,
    },
    /// Show the built-in scenarios, roles, model types and checks
    List,
    /// Copy a built-in scenario out, with its prompts and data, to edit
    Init {
        name: String,
        #[arg(long, value_name = "DIR", default_value = ".")]
        out: PathBuf,
    },
    /// Run scenarios × settings × seeds, and tabulate them
    Sweep(sweep::Args),
    /// Write one offline HTML page for a run, or one that compares several
    Report(report::Args),
    /// Write a checkpoint's model where transformers can load it
    Export {
        /// A run's folder
        run: PathBuf,
        /// `last`, `best` or a step's number
        #[arg(long, default_value = "last")]
        checkpoint: String,
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
}

#[derive(Args)]
struct ScenarioArgs {
    /// A TOML file, or the name of a built-in scenario; A+B lays B over A
    scenario: String,
    /// The tasks, as JSON Lines, a JSON array, Parquet or CSV
    #[arg(long, value_name = "FILE")]
    data: Option<String>,
    /// Override a key, as in --set run.seed=1; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Drawing {
    Mermaid,
    Dot,
}

impl ScenarioArgs {
    fn resolve(mut self, registry: &Registry) -> Result<Resolved> {
        self.settings.extend(self.data.as_deref().map(Resolved::data_setting));
        Resolved::load(&self.scenario, &self.settings, registry)
    }
}

/// The whole `rubrium` command, over the roles and policies in `registry`. Call it before starting any thread.
pub fn main(registry: Registry) -> ExitCode {
    rubrium_policies::torch::keep_freed_memory();
    let _telemetry = telemetry::start();
    let printed =
        execute(Cli::parse().command, &registry).and_then(|output| match io::stdout().write_all(output.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        });
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns what goes to standard output.
fn execute(command: Command, registry: &Registry) -> Result<String> {
    match command {
        Command::Run { scenario, dry_run: true, .. } => dry_run::run(&scenario.resolve(registry)?, registry),
        Command::Grade(args) => grade::run(args, registry),
        Command::Run { scenario, out, resume, .. } => {
            signals::listen()?;
            run::run(&scenario.resolve(registry)?, out, resume, registry)
        }
        Command::Validate(scenario) => run::validate(&scenario.resolve(registry)?, registry),
        Command::Graph { scenario, format } => graph(&scenario.resolve(registry)?, format, registry),
        Command::Sweep(args) => sweep::run(args, registry),
        Command::Report(args) => report::run(args, registry),
        Command::List => Ok(list(registry)),
        Command::Init { name, out } => init(&name, &out, registry),
        Command::Export { run, checkpoint, out } => export(&run, &checkpoint, &out),
    }
}

/// A drawing for each phase.
fn graph(resolved: &Resolved, format: Drawing, registry: &Registry) -> Result<String> {
    let draw = |stage: &run::Stage| match format {
        Drawing::Mermaid => stage.scenario.to_mermaid(),
        Drawing::Dot => stage.scenario.to_dot(),
    };
    Ok(run::stages(resolved, Path::new("."), registry)?.iter().map(draw).collect::<Vec<_>>().join("\n"))
}

fn list(registry: &Registry) -> String {
    let owned =
        |rows: Vec<(&str, &str)>| rows.into_iter().map(|(name, about)| (name.to_owned(), about.to_owned())).collect();
    let checks = |faults: bool| {
        let entries = CATALOGUE.iter().filter(|entry| entry.is_fault == faults);
        entries.map(|entry| (entry.signature(), format!("The answer {}", entry.about))).collect()
    };
    let sections: [(&str, Vec<(String, String)>); 6] = [
        ("Scenarios", owned(registry.scenarios())),
        ("Overlays, as in SCENARIO+OVERLAY", owned(registry.overlays())),
        ("Roles", owned(registry.roles())),
        ("Model types", owned(registry.policies())),
        ("Checks of merits, which take positive weights", checks(false)),
        ("Checks of faults, which take negative weights", checks(true)),
    ];
    let section = |(title, rows): (&str, Vec<(String, String)>)| {
        format!("{title}\n{}", rows.iter().map(|(name, about)| format!("  {name:30} {about}\n")).collect::<String>())
    };
    sections.map(section).join("\n")
}

fn init(name: &str, folder: &Path, registry: &Registry) -> Result<String> {
    let files: Vec<_> =
        builtin_files(name, registry)?.into_iter().map(|(path, text)| (folder.join(path), text)).collect();
    for (path, text) in &files {
        let is_safe = !path.exists() || fs::read(path).is_ok_and(|held| held == text.as_bytes());
        ensure!(is_safe, "{} already exists; choose another --out", path.display());
    }
    for (path, text) in &files {
        let written = fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(path, text));
        written.with_context(|| format!("can't write {}", path.display()))?;
    }
    Ok(files.iter().map(|(path, _)| format!("{}\n", path.display())).collect())
}

fn export(run: &Path, which: &str, out: &Path) -> Result<String> {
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
    Ok(format!("step {step} is in {}\n", out.display()))
}
