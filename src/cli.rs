//! The command line.

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum, ValueHint};
use clap_complete::Shell;
use rubrium_actors::{
    Registry,
    scenario::{Resolved, builtin_files},
};
use rubrium_roles::checks::CATALOGUE;

use crate::{
    agreement, criteria, doctor, dry_run,
    export::export,
    grade, report,
    run::{self, memory_plan, signals},
    serve, sweep, table, talk, telemetry,
    terminal::{inert_lines, print},
};

/// Trains language models with rubrics as rewards, and lets the rubrics evolve with the model
#[derive(Parser)]
#[command(name = "rubrium", version)]
#[command(after_help = "Examples:
  rubrium run demo
  rubrium list
  rubrium run grpo --data tasks.jsonl
  rubrium help run")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train or evaluate, as the scenario's graph says
    #[command(after_help = "Examples:
  rubrium run demo
  rubrium run grpo --data tasks.jsonl --dry-run
  rubrium run grpo --data tasks.jsonl --set run.seed=1 --out runs/first --resume")]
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
    #[command(after_help = "Examples:
  rubrium grade --data ifeval.jsonl --responses responses.jsonl
  rubrium grade --data tasks.jsonl --responses responses.jsonl --judge http://localhost:8000/v1")]
    Grade(grade::Args),
    /// Give a scenario's reward over HTTP, to another trainer
    #[command(after_help = "Examples:
  rubrium serve grpo --data tasks.jsonl --judge http://localhost:8000/v1
  rubrium serve mine.toml --data tasks.jsonl --port 8800 --out runs/pools")]
    Serve(serve::Args),
    /// Measure judges against labelled verdicts, side by side, with what they cost
    #[command(after_help = "Examples:
  rubrium judge-agreement --data labelled.jsonl --judge http://localhost:8000/v1 --judge HuggingFaceTB/SmolLM3-3B
  rubrium judge-agreement --data labelled.jsonl --scenario mine.toml --scenario mine.toml+fast")]
    JudgeAgreement(agreement::Args),
    /// Talk to a model, or to a run's checkpoint: a turn for each line that you type
    #[command(after_help = "Examples:
  rubrium chat HuggingFaceTB/SmolLM2-135M-Instruct
  rubrium chat runs/demo --checkpoint best --temperature 0.7")]
    Chat {
        #[command(flatten)]
        model: talk::ModelArgs,
        /// A system message
        #[arg(long, value_name = "TEXT")]
        system: Option<String>,
    },
    /// Answer a file of prompts: a JSON line for each, which `grade` takes as its responses
    #[command(after_help = "Examples:
  rubrium generate runs/demo --data tasks.jsonl > responses.jsonl
  rubrium generate HuggingFaceTB/SmolLM3-3B --data tasks.jsonl -n 4 --temperature 1")]
    Generate {
        #[command(flatten)]
        model: talk::ModelArgs,
        /// The prompts, as JSON Lines, a JSON array, Parquet or CSV
        #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
        data: String,
        /// Answers to each
        #[arg(short, default_value_t = 1)]
        n: usize,
    },
    /// Report every error in a scenario and its data, and any unsupported model, without loading weights
    #[command(after_help = "Examples:
  rubrium validate demo
  rubrium validate mine.toml --data tasks.jsonl
  rubrium validate grpo --gpu-memory 80 --gpus 8")]
    Validate {
        #[command(flatten)]
        scenario: ScenarioArgs,
        #[command(flatten)]
        gpus: memory_plan::Args,
    },
    /// Say what this machine has, and check that each of its devices computes rightly
    #[command(after_help = "Examples:
  rubrium doctor
  rubrium doctor > bug-report.txt")]
    Doctor,
    /// Draw a scenario's wiring
    #[command(after_help = "Examples:
  rubrium graph grpo
  rubrium graph mine.toml --format dot | dot -Tsvg > graph.svg")]
    Graph {
        #[command(flatten)]
        scenario: ScenarioArgs,
        /// The drawing's language
        #[arg(long, value_enum, default_value_t = Drawing::Mermaid)]
        format: Drawing,
    },
    /// Show the built-in scenarios, roles, model types and checks
    #[command(after_help = "Examples:
  rubrium list
  rubrium list | grep words")]
    List,
    /// Copy a built-in scenario out, with its prompts and data, to edit
    #[command(after_help = "Examples:
  rubrium init grpo
  rubrium init demo --out mine")]
    Init {
        /// One that `rubrium list` shows
        name: String,
        /// The folder to copy it into
        #[arg(long, value_name = "DIR", default_value = ".")]
        out: PathBuf,
    },
    /// Run scenarios × settings × seeds, and tabulate them
    #[command(after_help = "Examples:
  rubrium sweep grpo mine.toml --data tasks.jsonl --seeds 5
  rubrium sweep simulate --vary run.batch=8,16")]
    Sweep(sweep::Args),
    /// Write one offline HTML page for a run, or one that compares several
    #[command(after_help = "Examples:
  rubrium report runs/demo
  rubrium report runs/demo --watch
  rubrium report runs/first runs/second --out compared.html")]
    Report(report::Args),
    /// Write a run's tasks with the criteria that it discovered, and their histories, to edit and train on
    #[command(after_help = "Examples:
  rubrium criteria runs/demo --out discovered.jsonl
  rubrium criteria runs/demo --which pooled --out discovered.csv")]
    Criteria(criteria::Args),
    /// Print a run's metrics, samples or verdicts as flat rows, a JSON line for each
    #[command(after_help = "Examples:
  rubrium table runs/demo metrics
  rubrium table runs/demo samples > samples.jsonl")]
    Table(table::Args),
    /// Write a checkpoint's model where transformers can load it
    #[command(after_help = "Examples:
  rubrium export runs/demo --out model
  rubrium export runs/demo --checkpoint best --out model
  rubrium export runs/lora --merge --out model")]
    Export {
        /// A run's folder
        run: PathBuf,
        /// `last`, `best` or a step's number
        #[arg(long, default_value = "last")]
        checkpoint: String,
        /// Add LoRA's adapters to their base weights, and write a whole model
        #[arg(long)]
        merge: bool,
        /// A new folder for the model
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Print a script that makes a shell complete commands and options
    #[command(after_help = "Examples:
  source <(rubrium completions bash)
  rubrium completions fish > ~/.config/fish/completions/rubrium.fish")]
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
}

#[derive(Args)]
struct ScenarioArgs {
    /// A TOML file, or the name of a built-in scenario; A+B lays B over A
    #[arg(value_hint = ValueHint::FilePath)]
    scenario: String,
    /// The tasks, as JSON Lines, a JSON array, Parquet or CSV
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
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
    // SAFETY: nothing here has started a thread yet, and the caller is told to start none first.
    unsafe { rubrium_policies::torch::set_up_process() };
    let _telemetry = telemetry::start();
    match execute(Cli::parse().command, &registry).and_then(|output| Ok(print(&output)?)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            // It may quote a task or a model.
            eprintln!("error: {}", inert_lines(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Returns what goes to standard output.
fn execute(command: Command, registry: &Registry) -> Result<String> {
    match command {
        Command::Run { scenario, dry_run: true, .. } => dry_run::run(&scenario.resolve(registry)?, registry),
        Command::Grade(args) => grade::run(args, registry),
        Command::JudgeAgreement(args) => agreement::run(args, registry),
        Command::Run { scenario, out, resume, .. } => {
            signals::listen()?;
            run::run(&scenario.resolve(registry)?, out, resume, registry)
        }
        Command::Chat { model, system } => talk::chat(&model, system.as_deref(), registry),
        Command::Generate { model, data, n } => talk::generate(&model, &data, n, registry),
        Command::Validate { scenario, gpus } => run::validate(&scenario.resolve(registry)?, &gpus, registry),
        Command::Graph { scenario, format } => graph(&scenario.resolve(registry)?, format, registry),
        Command::Sweep(args) => sweep::run(args, registry),
        Command::Report(args) => report::run(args, registry),
        Command::Criteria(args) => criteria::run(args, registry),
        Command::Serve(args) => serve::run(args, registry),
        Command::Table(args) => table::run(args, registry),
        Command::Doctor => doctor::run(),
        Command::List => Ok(list(registry)),
        Command::Init { name, out } => init(&name, &out, registry),
        Command::Export { run, checkpoint, merge, out } => export(&run, &checkpoint, merge, &out),
        Command::Completions { shell } => completions(shell),
    }
}

fn completions(shell: Shell) -> Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "rubrium", &mut script);
    Ok(String::from_utf8(script)?)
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

#[test]
fn every_command_has_examples_that_parse() {
    let cli = Cli::command();
    for command in cli.get_subcommands().chain([&cli]) {
        let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(examples.contains(&format!("{} ", command.get_name())), "{examples}");
        for line in examples.lines().skip(1) {
            let words = line[line.find("rubrium").unwrap()..].split(['|', '>', ')']).next().unwrap();
            if let Err(error) = Cli::try_parse_from(words.split_whitespace()) {
                assert_eq!(error.kind(), clap::error::ErrorKind::DisplayHelp, "{line}");
            }
        }
    }
}
