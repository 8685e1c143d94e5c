//! The driver: admits episodes, commits steps, evaluates and checkpoints.

mod dropped;
mod network;
mod schedule;
mod visit;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::json;
use tracing::{Instrument, info_span};

pub use self::schedule::Position;
use self::{dropped::DropGuard, network::Network, schedule::Schedule, visit::Visit};
use crate::{
    Effect, Episode, Lesson, Load, Metrics, Task, Value,
    checkpoint::{Checkpoints, State, differences},
    data::Dataset,
    model::Model,
    run_folder::{EPISODES, EVAL, METRICS, RunFolder},
    scenario::Scenario,
};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(600);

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
    Committed {
        step: u64,
        steps: u64,
        metrics: &'a Metrics,
    },
    Saving,
}

/// Runs a scenario to its end in `folder`, and returns its last state.
pub fn run(
    scenario: &Scenario,
    data: &Dataset,
    folder: &Path,
    resume: bool,
    observer: &dyn Fn(Event),
) -> Result<State> {
    ensure!(!scenario.has_steps() || !data.train.is_empty(), "there are no tasks: give --data FILE, or set run.data");
    ensure!(scenario.eval.is_none() || !data.held_out.is_empty(), "there are no held-out tasks to evaluate on");
    let mut folder = RunFolder::claim(folder, resume)?;
    let checkpoints = Checkpoints::of_run(&folder.path);
    let saved = checkpoints.latest()?;
    let data_fingerprint = data.fingerprint();
    if let Some(saved) = &saved {
        let changed = differences(&saved.scenario, &scenario.resolved.table, "");
        ensure!(changed.is_empty(), "can't resume: the scenario differs from the run's in {}", changed.join(", "));
        ensure!(saved.data_fingerprint == data_fingerprint, "can't resume: the tasks differ from the run's");
    }

    actix::System::new().block_on(async {
        let models = load_models(scenario, &checkpoints, saved.as_ref(), observer).await?;
        let is_new = saved.is_none();
        let state = State { data_fingerprint, scenario: scenario.resolved.table.clone(), ..saved.unwrap_or_default() };
        folder.begin(&scenario.resolved.to_toml()?, &state.log_lengths)?;
        let schedule = Schedule::new(&scenario.run, if scenario.has_steps() { data.train.len() } else { 0 });
        let network = Network::start(scenario, &models);
        Driver { scenario, data, observer, folder, checkpoints, models, network, schedule, state }.run(is_new).await
    })
}

async fn load_models(
    scenario: &Scenario,
    checkpoints: &Checkpoints,
    saved: Option<&State>,
    observer: &dyn Fn(Event),
) -> Result<IndexMap<String, Model>> {
    let mut models = IndexMap::new();
    for (name, spec) in &scenario.models {
        observer(Event::Loading { model: name });
        let version = saved.and_then(|saved| saved.versions.get(name).copied());
        let checkpoint = saved.filter(|_| version.is_some()).map(|saved| checkpoints.model_folder(saved.step, name));
        let load = Load { trainable: spec.trainable, checkpoint: checkpoint.as_deref() };
        let policy = spec.policy.load(load).await.with_context(|| format!("can't load the model `{name}`"))?;
        models.insert(name.clone(), Model::start(name, policy, spec.sampling, version.unwrap_or(0)));
    }
    Ok(models)
}

struct Driver<'a> {
    scenario: &'a Scenario,
    data: &'a Dataset,
    observer: &'a dyn Fn(Event),
    folder: RunFolder,
    checkpoints: Checkpoints,
    models: IndexMap<String, Model>,
    network: Network<'a>,
    schedule: Schedule<'a>,
    state: State,
}

impl Driver<'_> {
    async fn run(mut self, is_new: bool) -> Result<State> {
        let run = &self.scenario.run;
        (self.observer)(Event::Started { step: self.state.step, steps: self.steps() });
        if is_new && self.scenario.eval.is_some() {
            let mut metrics = Metrics::default();
            ["step", "step_seconds", "episodes"].into_iter().for_each(|name| metrics.total(name, 0.0));
            self.evaluate(&mut metrics).await?;
            self.log(&metrics)?;
        }
        if is_new && self.steps() == 0 {
            self.save().await?;
        }

        // A small batch is judged together with those before it, so that one unlucky task can't stop the run.
        let planned = run.batch.get().min(self.data.train.len()).saturating_mul(self.steps() as usize);
        let mut guard = DropGuard::new(run.batch.get().max(32).min(planned), run.max_dropped);
        let mut last_saved = Instant::now();
        while self.state.step < self.steps() {
            let mut metrics = self.step(&mut guard).await?;
            let step = self.state.step;
            let is_last = step == self.steps();
            let is_due = |every: std::num::NonZeroU64| step % every == 0;
            let mut is_best = false;
            if self.scenario.eval.as_ref().is_some_and(|eval| is_last || eval.every.is_some_and(is_due)) {
                let score = self.evaluate(&mut metrics).await?;
                is_best = self.state.best.is_none_or(|(_, best)| score > best);
                self.state.best = if is_best { Some((step, score)) } else { self.state.best };
            }
            self.log(&metrics)?;
            if is_last || is_best || run.checkpoint_every.map_or(last_saved.elapsed() >= CHECKPOINT_INTERVAL, is_due) {
                self.save().await?;
                last_saved = Instant::now();
            }
        }
        self.checkpoints.export(&self.state, &self.folder.path.join("model")).context("can't export the model")?;
        Ok(self.state)
    }

    fn steps(&self) -> u64 {
        self.state.step + self.schedule.steps_left(self.state.step, self.state.position)
    }

    fn progress(&self) -> f64 {
        self.state.step as f64 / self.steps().max(1) as f64
    }

    async fn step(&mut self, guard: &mut DropGuard) -> Result<Metrics> {
        let started = Instant::now();
        let (batch, progress) = (self.scenario.run.batch.get(), self.progress());
        let most = batch.saturating_add(self.scenario.run.max_refill.unwrap_or(batch.saturating_mul(2)));
        let mut visits: Vec<Visit> = Vec::new();
        loop {
            let kept = visits.iter().filter(|visit| !visit.declined()).count();
            let taken = self.schedule.take(&mut self.state.position, (batch - kept).min(most - visits.len()));
            if taken.is_empty() {
                break;
            }
            let tasks: Vec<_> = taken.into_iter().map(|task| self.data.train[task].clone()).collect();
            visits.extend(self.visit(&tasks, visits.len(), false, progress).await?);
        }
        guard.admit(&visits)?;
        let rollout = started.elapsed();

        self.state.step += 1;
        self.schedule.end_step(&mut self.state.position);
        let committed = self.commit(&visits).instrument(info_span!("commit", step = visits[0].step)).await?;
        let mut metrics = Metrics::default();
        metrics.total("step", self.state.step as f64);
        metrics.total("step_seconds", started.elapsed().as_secs_f64());
        metrics.total("rollout_seconds", rollout.as_secs_f64());
        metrics.absorb("", &committed);
        Ok(metrics)
    }

    async fn visit(
        &mut self,
        tasks: &[Arc<Task>],
        first_slot: usize,
        held_out: bool,
        progress: f64,
    ) -> Result<Vec<Visit>> {
        let step = self.state.step + u64::from(!held_out);
        let episodes = tasks.iter().zip(first_slot..).map(|(task, slot)| {
            // A held-out task has no pool, even if it shares its id with a trained one.
            let stores = self.state.stores.iter().filter(|_| !held_out);
            let pools =
                stores.filter_map(|(store, pools)| Some((store.clone(), pools.get(&task.id)?.clone()))).collect();
            let span = info_span!(parent: None, "episode", task = task.id, step, slot, held_out);
            Episode {
                task: task.clone(),
                step,
                slot,
                progress,
                held_out,
                run_seed: self.scenario.run.seed,
                pools,
                span,
            }
        });
        let mut done = first_slot;
        let tell = |done| (self.observer)(Event::Episodes { held_out, done, of: first_slot + tasks.len() });
        tell(done);
        self.network
            .visit(episodes, || {
                done += 1;
                tell(done);
            })
            .await
    }

    /// Applies what the step's episodes staged, in slot order.
    async fn commit(&mut self, visits: &[Visit]) -> Result<Metrics> {
        let mut metrics = Metrics::default();
        // By model: the learner's name, and its lessons.
        let mut lessons: IndexMap<&String, (&str, Vec<Lesson>)> = IndexMap::new();
        for visit in visits {
            visit.tally(&mut metrics);
            let mut record = visit.record(self.scenario);
            for (node, effect) in visit.effects() {
                let ports = &self.scenario.nodes[node].ports;
                let undeclared = || format!("node `{node}` staged an effect that its ports don't declare");
                match effect {
                    Effect::Learn { lesson, advantages } => {
                        let model = ports.trains.as_ref().with_context(undeclared)?;
                        lessons.entry(model).or_insert((node, Vec::new())).1.push(lesson.clone());
                        record["advantages"][node] = json!(advantages);
                    }
                    Effect::Decline => {
                        metrics.total("declined", 1.0);
                        record["declined"] = true.into();
                    }
                    Effect::Edit(edit) => {
                        let store = ports.store.as_ref().with_context(undeclared)?;
                        let pools = self.state.stores.entry(store.clone()).or_default();
                        let pool = pools.entry(visit.task.id.clone()).or_default();
                        let change = pool.apply(edit, self.scenario.stores[store].capacity.get());
                        metrics.total(format!("{node}/retired"), change.retired.len() as f64);
                        metrics.total(format!("{node}/added"), change.added.len() as f64);
                        metrics.total(format!("{node}/evicted"), change.evicted.len() as f64);
                        record["pool_changes"][node] = json!(change);
                    }
                }
            }
            self.folder.append(EPISODES, &record)?;
        }
        for (name, model) in &self.models {
            let (node, lessons) = lessons.swap_remove(name).unwrap_or_default();
            let learned = model.commit(lessons).await.with_context(|| format!("the update by node `{node}` failed"))?;
            metrics.absorb(&format!("{node}/"), &learned);
        }
        Ok(metrics)
    }

    /// Scores the held-out tasks. Whatever their episodes staged is thrown away.
    async fn evaluate(&mut self, metrics: &mut Metrics) -> Result<f64> {
        let started = Instant::now();
        let source = self.scenario.eval_score.as_ref().context("the scenario has no [eval]")?;
        let visits = self.visit(&self.data.held_out, 0, true, self.progress()).await?;
        DropGuard::new(visits.len(), self.scenario.run.max_dropped).admit(&visits).context("evaluation failed")?;
        let mut eval = Metrics::default();
        for visit in &visits {
            let scores = match visit.output(source) {
                Some(Value::Scores(scores)) => scores.to_vec(),
                Some(Value::Rewards(group)) => group.rewards.clone(),
                _ => Vec::new(),
            };
            eval.mean("score", scores.iter().copied());
            visit.tally(&mut eval);
            let mut record = visit.record(self.scenario);
            record["score"] = scores.into();
            self.folder.append(EVAL, &record)?;
        }
        // Or the next step's arithmetic would depend on whether there had been an evaluation.
        for model in self.models.values() {
            model.commit(Vec::new()).await?;
        }
        eval.total("seconds", started.elapsed().as_secs_f64());
        metrics.absorb("eval/", &eval);
        eval.get("score").context("every held-out episode was dropped")
    }

    fn log(&mut self, metrics: &Metrics) -> Result<()> {
        self.folder.append(METRICS, &metrics.to_json())?;
        (self.observer)(Event::Committed { step: self.state.step, steps: self.steps(), metrics });
        Ok(())
    }

    async fn save(&mut self) -> Result<()> {
        (self.observer)(Event::Saving);
        let saved = async {
            self.state.log_lengths = self.folder.sync()?;
            let begun = self.checkpoints.begin()?;
            for (name, model) in self.models.iter().filter(|(name, _)| self.scenario.models[*name].trainable) {
                self.state.versions.insert(name.clone(), model.save(begun.join(name)).await?);
            }
            self.checkpoints.finish(&begun, &self.state)
        };
        saved.await.context("can't write the checkpoint")
    }
}
