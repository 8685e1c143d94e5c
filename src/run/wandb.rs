//! Has a child process copy a run's logs to Weights & Biases. The run never waits for it until its own end.

use std::{
    io::{self, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Sender},
    thread,
    time::{Duration, Instant},
};

use indexmap::IndexMap;
use rubrium_actors::{
    Index, Kind,
    checkpoint::Checkpoints,
    run_folder::{EPISODES, EVAL, METRICS},
    scenario::{Scenario, Source},
};
use rubrium_roles::default_interpreter;
use serde_json::json;

const SCRIPT: &str = include_str!("../../python/rubrium/_wandb.py");
const TIME_TO_FINISH: Duration = Duration::from_secs(120);

pub struct Wandb {
    child: Child,
    /// Dropping it tells the child to finish.
    lines: Option<Sender<String>>,
}

impl Wandb {
    /// If the scenario asks for it. The logs must already be cut back to `step`, from which the run goes on.
    pub fn start(scenario: &Scenario, folder: &Path, step: u64) -> Option<Self> {
        let (project, python) = (scenario.run.wandb.as_ref()?, default_interpreter());
        // In a group of its own, so that Ctrl-C leaves it able to finish.
        let mut command = Command::new(&python);
        let started = command.args(["-c", SCRIPT]).stdin(Stdio::piped()).stdout(io::stderr()).process_group(0).spawn();
        let warn = |error: &io::Error| {
            eprintln!("warning: run.wandb needs Python, and can't start {python}: {error}. RUBRIUM_PYTHON may name one")
        };
        let mut child = started.inspect_err(warn).ok()?;
        let (mut input, (lines, unsent)) = (child.stdin.take()?, mpsc::channel::<String>());
        thread::spawn(move || unsent.iter().try_for_each(|line| input.write_all((line + "\n").as_bytes())));
        let setup = json!({
            "project": project,
            "folder": folder.to_string_lossy(),
            "logs": [METRICS, EPISODES, EVAL],
            // With no checkpoint a run starts over, maybe with another scenario.
            "is_fresh": Checkpoints::of_run(folder).steps().is_empty(),
            "scenario": scenario.resolved.table,
            "scored": scored(scenario),
        });
        _ = lines.send(setup.to_string());
        let wandb = Self { child, lines: Some(lines) };
        wandb.send_until(step);
        Some(wandb)
    }

    pub fn send_until(&self, step: u64) {
        // If it has gone, it has said why.
        self.lines.iter().for_each(|lines| _ = lines.send(step.to_string()));
    }
}

impl Drop for Wandb {
    fn drop(&mut self) {
        self.lines = None;
        let asked = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && asked.elapsed() < TIME_TO_FINISH {
            thread::sleep(Duration::from_millis(20));
        }
        let why = match self.child.try_wait() {
            Ok(Some(status)) if status.success() => return,
            Ok(Some(status)) => format!("ended with {status}"),
            _ => format!("was still at work after {TIME_TO_FINISH:?}"),
        };
        _ = self.child.kill().and_then(|()| self.child.wait());
        eprintln!(
            "warning: W&B lacks some of the run, as its process {why}. The run's folder is whole, and --resume sends the steps that are left"
        );
    }
}

/// For each node that answers, the outputs that have a number for each of its answers.
fn scored(scenario: &Scenario) -> IndexMap<&str, Vec<String>> {
    let writers = scenario.nodes.iter().filter(|(_, node)| node.ports.answers);
    let mut scored: IndexMap<_, _> = writers.map(|(name, _)| (name.as_str(), Vec::new())).collect();
    for (name, node) in &scenario.nodes {
        for (output, (_, kind, _)) in node.ports.outputs.iter().enumerate() {
            let source = Source { node: name.clone(), output };
            let writer = writer(scenario, &source).filter(|_| matches!(kind, Kind::Scores | Kind::Rewards));
            if let Some(outputs) = writer.and_then(|writer| scored.get_mut(writer)) {
                outputs.push(scenario.label(name, output));
            }
        }
    }
    scored
}

/// Like `Scenario::sampler`, but a score leads back through its verdicts to the answers that they were judged on.
fn writer<'a>(scenario: &'a Scenario, source: &'a Source) -> Option<&'a str> {
    let (mut source, mut is_of_verdicts) = (source, false);
    loop {
        let node = &scenario.nodes[&source.node];
        let port;
        (port, is_of_verdicts) = match (node.ports.outputs[source.output].2, is_of_verdicts) {
            (Index::AnswersOf(port), _) | (Index::SomeOf(port) | Index::Like(port), true) => (port, true),
            (Index::Crossed { answers: port, .. }, true) | (Index::Like(port), false) => (port, false),
            _ => return scenario.sampler(source),
        };
        source = node.inputs.get(port)?;
    }
}
