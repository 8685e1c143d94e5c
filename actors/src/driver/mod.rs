//! The driver: admits episodes, commits steps, evaluates and checkpoints.

mod answers;
mod commit;
mod dropped;
mod host;
mod logs;
mod models;
mod network;
mod outcome;
mod ranks;
mod record;
mod sampler;
mod schedule;
mod scorer;
mod stall;
mod steps;
mod trace;
mod visit;

use std::{collections::VecDeque, path::Path};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;

use self::{logs::Logs, network::Network, ranks::Ranks, schedule::Schedule, steps::Driver};
pub use self::{
    models::{inspect_models, plan_memory},
    outcome::SCORE,
    sampler::Sampler,
    scorer::{Scored, Scorer},
};
use crate::{
    checkpoint::{Checkpoints, State, differences, resume_advice},
    data::Dataset,
    run_folder::{Reader, Writer},
    runtime::{
        Peers, Stop,
        clock::{self, Clock},
    },
    scenario::Scenario,
    types::Metrics,
};

/// What a run is doing, for whoever shows its progress.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Loading {
        model: &'a str,
    },
    /// The models are loaded, and `step` steps were already taken.
    Started {
        step: u64,
        steps: u64,
    },
    Episodes {
        held_out: bool,
        done: usize,
        of: usize,
    },
    /// No node has finished anything for `run.stall_after`. It says who waits for what.
    Stalled(&'a str),
    Committed {
        step: u64,
        steps: u64,
        metrics: &'a Metrics,
    },
    Saving,
}

/// What someone who follows a run's metrics asks of it.
#[derive(Clone, Debug, Default)]
pub struct Review {
    /// For each of these steps, the last checkpoint up to it is kept.
    pub pinned: Vec<u64>,
    /// The run is saved, and ends with this error, unless it has no step left.
    pub stop: Option<String>,
}

/// Runs a scenario to its end in `folder`, in this process alone, and returns its last state.
pub fn run(
    scenario: &Scenario,
    data: &Dataset,
    folder: &Path,
    resume: bool,
    observer: &dyn Fn(Event),
) -> Result<State> {
    Launch { folder, resume, observer, peers: None, stop: &Stop::default() }.run(scenario, data)
}

/// Where and how a scenario is run.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub folder: &'a Path,
    pub resume: bool,
    pub observer: &'a dyn Fn(Event),
    /// The other processes, which must all be launched alike and see the same folder.
    pub peers: Option<&'a dyn Peers>,
    pub stop: &'a Stop,
}

impl Launch<'_> {
    pub fn run(self, scenario: &Scenario, data: &Dataset) -> Result<State> {
        self.run_reviewed(scenario, data, &Review::default)
    }

    /// `review` is asked between steps and at each checkpoint. Only the first rank's answer counts.
    pub fn run_reviewed(self, scenario: &Scenario, data: &Dataset, review: &dyn Fn() -> Review) -> Result<State> {
        ensure!(
            !scenario.has_steps() || !data.train.is_empty(),
            "there are no tasks: give --data FILE, or set run.data"
        );
        ensure!(
            scenario.eval.is_none() || !data.held_out.is_empty(),
            "there are no tasks to score: give --data FILE, or set eval.data"
        );
        let mut ranks = Ranks::new(self.peers, scenario.run.max_cost);
        for (name, spec) in scenario.models.iter().filter(|(_, spec)| spec.trainable && self.peers.is_some()) {
            ensure!(spec.policy.trains_across_ranks(), "the model `{name}` can be trained only by a single process");
        }
        let folder = ranks.lead(|| Writer::claim(self.folder, self.resume))?;
        let checkpoints = Checkpoints::of_run(self.folder);
        ranks.verify(&checkpoints)?;
        let saved = checkpoints.latest()?;
        let node_files = scenario.file_digests()?;
        if let Some(saved) = &saved {
            let changed = differences(&saved.scenario, &scenario.resolved.table, &[], &scenario.declarations);
            ensure!(
                changed.is_empty(),
                "can't resume: the scenario differs from the run's in {}\n{}",
                changed.join(", "),
                resume_advice(self.folder)
            );
            for (path, digest) in &saved.node_files {
                ensure!(
                    node_files.get(path) == Some(digest),
                    "can't resume: {path}, or a file that it imports, has changed"
                );
            }
            data.compare(&saved.data).context("can't resume")?;
        }
        let saved_step = saved.as_ref().map(|saved| saved.step);
        let mut state = saved.unwrap_or_else(|| State { unevaluated: before_training(scenario), ..State::default() });
        let has_new_best =
            saved_step.is_some() && state.scenario["eval"]["best"] != scenario.resolved.table["eval"]["best"];
        if let Some(eval) = scenario.eval.as_ref().filter(|_| has_new_best) {
            state.choose_best_anew(eval, &checkpoints, Reader::open(self.folder)?)?;
        }
        (state.data, state.scenario) = (data.fingerprint(), scenario.resolved.table.clone());
        state.node_files = node_files;
        ranks.agree(&state)?;
        ranks.begin_spending(Reader::open(self.folder)?.cost()?);

        let schedule = Schedule::new(&scenario.run, if scenario.has_steps() { data.train.len() } else { 0 });
        let has_work = state.unevaluated.is_some() || schedule.steps_left(state.step, state.position) > 0;
        let mut specs = scenario.models.values();
        let is_virtual = specs.len() > 0 && specs.all(|spec| spec.policy.is_simulated());
        clock::block_on(is_virtual, async {
            let is_over = saved_step.is_some() && !has_work;
            let models =
                if is_over { IndexMap::new() } else { models::load(&self, scenario, &checkpoints, &mut state).await? };
            let clock = Clock::resume(state.elapsed).await;
            let logs = folder.map(|folder| Logs::begin(folder, scenario, &state, clock)).transpose()?;
            let (network, begun) = (Network::start(scenario, &models), VecDeque::new());
            let _armed = self.stop.arm();
            Driver {
                scenario,
                data,
                launch: self,
                review,
                ranks,
                logs,
                checkpoints,
                models,
                network,
                schedule,
                state,
                saved_step,
                begun,
            }
            .run()
            .await
        })
    }
}

/// Step 0's metrics, to which the first evaluation is added.
fn before_training(scenario: &Scenario) -> Option<Metrics> {
    let mut metrics = scenario.eval.is_some().then(Metrics::default)?;
    ["step", "step_seconds", "episodes"].into_iter().for_each(|name| metrics.total(name, 0.0));
    Some(metrics)
}
