//! `rubrium run` and `rubrium validate`, for one scenario or for a series of phases.

mod best;
pub mod memory_plan;
mod progress;
pub mod results;
mod resume;
pub mod signals;
mod summary;
mod wandb;

use std::{
    cell::OnceCell,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rubrium_actors::{
    Peers, Registry, ValidationErrors,
    checkpoint::State,
    data::Dataset,
    driver::{Event, Launch, inspect_models},
    run_folder::{PHASES, Reader, claim_folder},
    scenario::{Resolved, Scenario, check_files},
};
use rubrium_policies::torch::join_peers;

use self::{memory_plan::Planner, progress::Progress, signals::STOP, summary::summarise, wandb::Wandb};
use crate::health::{self, Health};

/// A checked scenario, or one phase of one.
pub struct Stage {
    pub phase: Option<String>,
    pub scenario: Scenario,
    pub awaits_data: bool,
}

/// Checks every phase, before any has run.
pub fn stages(resolved: &Resolved, folder: &Path, registry: &Registry) -> Result<Vec<Stage>> {
    let phases = resume::phases(resolved, folder, registry)?;
    if phases.is_empty() {
        let scenario = Scenario::check(resolved.clone(), registry).and_then(best::check).map_err(|mut errors| {
            check_files(resolved, registry, &mut errors);
            errors
        });
        return Ok(vec![Stage { phase: None, scenario: scenario.context(resolved.name.clone())?, awaits_data: false }]);
    }
    let (mut stages, mut errors) = (Vec::new(), ValidationErrors::default());
    for phase in phases {
        match Scenario::check(phase.resolved, registry).and_then(best::check) {
            Ok(scenario) => stages.push(Stage { phase: Some(phase.name), scenario, awaits_data: phase.awaits_data }),
            Err(found) => {
                errors.messages.extend(found.messages.iter().map(|error| format!("phases.{}.{error}", phase.name)))
            }
        }
    }
    if errors.is_empty() { Ok(stages) } else { Err(errors).context(resolved.name.clone()) }
}

impl Stage {
    fn data(&self, registry: &Registry) -> Result<Dataset> {
        self.named(Dataset::load(&self.scenario, registry).map_err(Into::into))
    }

    /// `None` if an earlier phase has yet to write it.
    fn known_data(&self, registry: &Registry) -> Result<Option<Dataset>> {
        (!self.awaits_data).then(|| self.data(registry)).transpose()
    }

    /// Fails if it uses a type of model that this build lacks.
    fn ensure_supported(&self) -> Result<()> {
        for (name, model) in &self.scenario.models {
            if let Some(reason) = rubrium_policies::unavailable(model.type_name) {
                bail!("can't load the model `{name}`: {reason}");
            }
        }
        Ok(())
    }

    fn named<T>(&self, result: Result<T>) -> Result<T> {
        match &self.phase {
            Some(phase) => result.with_context(|| format!("phase `{phase}`")),
            None => result,
        }
    }
}

pub fn validate(resolved: &Resolved, gpus: &memory_plan::Args, registry: &Registry) -> Result<String> {
    let (mut report, mut planner, mut refusals) = (String::new(), Planner::new(gpus, registry), Vec::new());
    for stage in stages(resolved, Path::new("."), registry)? {
        let scenario = &stage.scenario;
        let data = stage.known_data(registry)?;
        let tasks = match data.map(|data| (data.train.len(), data.held_out.len())) {
            None => "tasks from an earlier phase".into(),
            Some((0, 0)) => "no data given".into(),
            Some((0, held_out)) => format!("tasks: {held_out} to score"),
            Some((train, held_out)) => format!("tasks: {train} to train on, {held_out} held out"),
        };
        report += &format!("{} is valid: {} nodes, {tasks}\n", scenario.resolved.name, scenario.nodes.len());
        if !scenario.pruned.is_empty() {
            report += &format!("pruned, as they feed nothing: {}\n", scenario.pruned.join(", "));
        }
        report.extend(health::foreseen(scenario).into_iter().map(|warning| warning + "\n"));
        if let Err(error) = stage.ensure_supported() {
            report +=
                &format!("note: the options of `torch` models are unchecked, and a run here would fail: {error}\n");
        }
        stage.named(inspect_models(scenario))?.iter().for_each(|note| eprintln!("note: {note}"));
        if let Some(planner) = &mut planner {
            let folder = Path::new(stage.phase.as_deref().unwrap_or("."));
            match stage.named(planner.plan(&scenario.resolved, folder)) {
                Ok(plan) => report += &plan,
                Err(error) => refusals.push(format!("{error:#}")),
            }
        }
    }
    ensure!(refusals.is_empty(), refusals.join("\n"));
    Ok(report)
}

/// Runs a scenario, or each of its phases in turn, and returns the summary that the command prints.
pub fn run(resolved: &Resolved, out: Option<PathBuf>, resume: bool, registry: &Registry) -> Result<String> {
    let folder = out.clone().unwrap_or_else(|| default_folder(&resolved.name, resume));
    let stages = stages(resolved, &folder, registry).map_err(|errors| resume::advise(errors, &folder, resume))?;
    let peers = join_peers(Duration::from_secs_f64(stages[0].scenario.run.peer_timeout))?;
    ensure!(peers.is_none() || out.is_some(), "a run over several processes needs --out, a folder that they all see");
    let leads = peers.as_ref().is_none_or(|peers| peers.rank() == 0);
    let datasets = stages.iter().map(|stage| stage.known_data(registry)).collect::<Result<Vec<_>>>()?;
    if stages[0].phase.is_some() {
        let has_tasks = |data: &Dataset| !data.train.is_empty() || !data.held_out.is_empty();
        ensure!(datasets.iter().flatten().all(has_tasks), "there are no tasks: give --data FILE, or set run.data");
        // Before an earlier phase has spent anything.
        stages.iter().try_for_each(|stage| {
            stage.named(stage.ensure_supported().and_then(|()| inspect_models(&stage.scenario).map(drop)))
        })?;
        leads.then(|| claim_for_phases(&folder, resolved, resume)).transpose()?;
    }
    let (mut summaries, mut spent) = (Vec::new(), 0.0);
    for (mut stage, data) in stages.into_iter().zip(datasets) {
        let folder = stage.phase.as_ref().map_or(folder.clone(), |phase| folder.join(phase));
        ensure!(!STOP.is_asked(), "stopped by a signal. To go on, run the same command with --resume");
        if let Some(phase) = stage.phase.as_ref().filter(|_| leads) {
            eprintln!("phase `{phase}`");
            summaries.push(format!("== {phase} =="));
        }
        // The phases share one budget.
        stage.scenario.run.max_cost = stage.scenario.run.max_cost.map(|most| most - spent);
        let data = data.map_or_else(|| stage.data(registry), Ok)?;
        let state = stage.named(with_progress(&stage.scenario, &data, &folder, resume, peers.as_deref()))?;
        let summary = leads.then(|| conclude(&stage.scenario, &folder, &state)).transpose();
        summaries.extend(stage.named(shared(summary, peers.as_deref()))?);
        spent += Reader::open(&folder)?.cost()?;
    }
    Ok(summaries.join("\n"))
}

/// The summary of a run that has ended and is saved, unless nothing came of it.
fn conclude(scenario: &Scenario, folder: &Path, state: &State) -> Result<String> {
    let health = Health::read(scenario, folder)?;
    health.record()?;
    let summary = summarise(scenario, folder, state, health.warnings())?;
    let Some(failure) = health.failure() else { return Ok(summary) };
    let lines = [vec![format!("{failure}. The run is in {}", folder.display())], health.warnings()];
    bail!(lines.concat().join("\n"))
}

/// The first rank's failure is every rank's, or the others would go on to the next phase.
fn shared<T>(own: Result<T>, peers: Option<&dyn Peers>) -> Result<T> {
    let error = own.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
    let told = peers.map(|peers| peers.all_gather_object(&serde_json::to_vec(&error)?)).transpose();
    let own = own?;
    let first: String = told?.map_or(Ok(String::new()), |all| serde_json::from_slice(&all[0]))?;
    ensure!(first.is_empty(), first);
    Ok(own)
}

/// Only the first rank shows its progress, but any may stall.
pub fn with_progress(
    scenario: &Scenario,
    data: &Dataset,
    folder: &Path,
    resume: bool,
    peers: Option<&dyn Peers>,
) -> Result<State> {
    let rank = peers.map_or(0, Peers::rank);
    // Before the progress bar, so that it is waited for once that is gone.
    let wandb = OnceCell::new();
    let progress = (rank == 0).then(|| Progress::new(scenario, folder));
    health::foreseen(scenario).iter().filter(|_| rank == 0).for_each(|warning| eprintln!("{warning}"));
    let observer = |event: Event| match (&progress, event) {
        (Some(progress), _) => {
            progress.show(event);
            match event {
                Event::Started { step, .. } => _ = Wandb::start(scenario, folder, step).map(|one| wandb.set(one)),
                Event::Committed { step, .. } => wandb.get().iter().for_each(|wandb| wandb.send_until(step)),
                _ => {}
            }
        }
        (None, Event::Stalled(waits)) => eprintln!("rank {rank}: {waits}"),
        (None, _) => {}
    };
    let review = || progress.as_ref().map(Progress::review).unwrap_or_default();
    Launch { folder, resume, observer: &observer, peers, stop: &STOP }.run_reviewed(scenario, data, &review)
}

/// Each phase claims and locks its own folder within this one.
fn claim_for_phases(folder: &Path, resolved: &Resolved, resume: bool) -> Result<()> {
    if !claim_folder(folder, PHASES, resume)? {
        fs::write(folder.join(PHASES), resolved.to_toml()?)?;
    }
    Ok(())
}

/// The first free one of `runs/NAME`, `runs/NAME-2` and so on or, to resume, the last taken.
fn default_folder(name: &str, resume: bool) -> PathBuf {
    let folder = |n: usize| Path::new("runs").join(if n == 1 { name.into() } else { format!("{name}-{n}") });
    let taken = (1..).take_while(|&n| folder(n).exists()).count();
    folder(if resume { taken.max(1) } else { taken + 1 })
}
