//! The driver: admits episodes, commits steps, evaluates and checkpoints.

mod dropped;
mod evaluation;
mod network;
mod record;
mod schedule;
mod trace;
mod visit;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use tokio::time::Instant;
use tracing::{Instrument, info, info_span};

use self::{
    dropped::DropGuard, evaluation::Evaluation, network::Network, record::Record, schedule::Schedule, trace::Trace,
    visit::Visit,
};
pub use self::{evaluation::SCORE, schedule::Position};
use crate::{
    Budget, Effect, Episode, Lesson, Load, METRICS_TARGET, Metrics, Skip, Task,
    checkpoint::{Checkpoints, State, differences},
    clock::{self, Clock},
    data::Dataset,
    model::Model,
    run_folder::{EPISODES, EVAL, EVENTS, METRICS, RunFolder, data_file},
    scenario::Scenario,
    spans::{self, Identity},
    tensorboard,
    timing::Period,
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
    ensure!(
        scenario.eval.is_none() || !data.held_out.is_empty(),
        "there are no tasks to score: give --data FILE, or set eval.data"
    );
    let mut folder = RunFolder::claim(folder, resume)?;
    let checkpoints = Checkpoints::of_run(&folder.path);
    let saved = checkpoints.latest()?;
    let data_fingerprint = data.fingerprint();
    if let Some(saved) = &saved {
        let changed = differences(&saved.scenario, &scenario.resolved.table, "");
        ensure!(changed.is_empty(), "can't resume: the scenario differs from the run's in {}", changed.join(", "));
        ensure!(saved.data_fingerprint == data_fingerprint, "can't resume: the tasks differ from the run's");
    }

    let mut specs = scenario.models.values();
    let is_virtual = specs.len() > 0 && specs.all(|spec| spec.policy.is_simulated());
    clock::block_on(is_virtual, async {
        let models = load_models(scenario, &checkpoints, saved.as_ref(), observer).await?;
        let mut state = saved.unwrap_or_else(|| State { unevaluated: before_training(scenario), ..State::default() });
        (state.data_fingerprint, state.scenario) = (data_fingerprint, scenario.resolved.table.clone());
        folder.begin(scenario, &state.log_lengths)?;
        let clock = Clock::resume(state.elapsed).await;
        if !state.log_lengths.contains_key(EVENTS) {
            folder.append_bytes(EVENTS, &tensorboard::header(clock.date()))?;
        }
        let is_done = |step, held_out| (step, held_out) <= (state.step, state.unevaluated.is_none());
        let trace = Trace::open(&folder.path, clock, state.trace_stride, is_done)?;
        let budget = Budget { most: scenario.run.max_cost, ..Budget::default() };
        budget.meter.lock().cost = folder.cost()?;
        let schedule = Schedule::new(&scenario.run, if scenario.has_steps() { data.train.len() } else { 0 });
        let network = Network::start(scenario, &models);
        Driver { scenario, data, observer, folder, checkpoints, models, network, schedule, budget, clock, trace, state }
            .run()
            .await
    })
}

/// Step 0's metrics, to which the first evaluation is added.
fn before_training(scenario: &Scenario) -> Option<Metrics> {
    let mut metrics = scenario.eval.is_some().then(Metrics::default)?;
    ["step", "step_seconds", "episodes"].into_iter().for_each(|name| metrics.total(name, 0.0));
    Some(metrics)
}

async fn load_models(
    scenario: &Scenario,
    checkpoints: &Checkpoints,
    saved: Option<&State>,
    observer: &dyn Fn(Event),
) -> Result<IndexMap<String, Model>> {
    let mut models = IndexMap::new();
    let (served, local): (Vec<_>, Vec<_>) = scenario.models.iter().partition(|(_, spec)| spec.policy.is_served());
    for (name, spec) in served.into_iter().chain(local) {
        observer(Event::Loading { model: name });
        let version = saved.and_then(|saved| saved.versions.get(name).copied());
        let checkpoint = saved.filter(|_| version.is_some()).map(|saved| checkpoints.model_folder(saved.step, name));
        let load = Load { trainable: spec.trainable, checkpoint: checkpoint.as_deref(), ..Load::default() };
        let policy = spec.policy.load(load).await.with_context(|| format!("can't load the model `{name}`"))?;
        models.insert(
            name.clone(),
            Model::start(name, Identity::of(scenario, name), policy, spec.sampling, version.unwrap_or(0)),
        );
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
    budget: Budget,
    clock: Clock,
    trace: Trace,
    state: State,
}

impl Driver<'_> {
    async fn run(mut self) -> Result<State> {
        let run = &self.scenario.run;
        (self.observer)(Event::Started { step: self.state.step, steps: self.steps() });
        let is_best = self.evaluate().await?;
        if is_best || self.state.step == self.steps() {
            self.save().await?;
        }

        // A small batch is judged together with those before it, so that one unlucky task can't stop the run.
        let planned = run.batch.get().min(self.data.train.len()).saturating_mul(self.steps() as usize);
        let mut guard = DropGuard::new(run.batch.get().max(32).min(planned), run.max_dropped);
        // On the real clock, since it is real work that a crash would lose.
        let mut last_saved = std::time::Instant::now();
        while self.state.step < self.steps() {
            let metrics = self.step(&mut guard).await?;
            let step = self.state.step;
            let is_last = step == self.steps();
            let is_due = |every: std::num::NonZeroU64| step % every == 0;
            if self.scenario.eval.as_ref().is_some_and(|eval| is_last || eval.every.is_some_and(is_due)) {
                self.state.unevaluated = Some(metrics);
            } else {
                self.log(&metrics)?;
            }
            let is_best = self.evaluate().await?;
            if is_last || is_best || run.checkpoint_every.map_or(last_saved.elapsed() >= CHECKPOINT_INTERVAL, is_due) {
                self.save().await?;
                last_saved = std::time::Instant::now();
            }
        }
        self.trace.finish()?;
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
        let mut position = self.state.position;
        loop {
            let kept = visits.iter().filter(|visit| !visit.declined()).count();
            let taken = self.schedule.take(&mut position, (batch - kept).min(most - visits.len()));
            if taken.is_empty() {
                break;
            }
            let tasks = taken.into_iter().map(|task| self.data.train.get(task)).collect::<Result<Vec<_>>>()?;
            visits.extend(self.visit(&tasks, visits.len(), false, progress).await?);
        }
        guard.admit(&visits)?;
        let rollout = started.elapsed();

        self.state.step += 1;
        self.state.position = position;
        self.schedule.end_step(&mut self.state.position);
        let span = info_span!("commit", rubrium.step = self.state.step as i64);
        for visit in &visits {
            span.follows_from(&visit.span);
            visit.span.follows_from(&span);
        }
        let committed = self.commit(&visits).instrument(span).await?;
        self.trace.add(self.state.step, &visits, Some(Period::since(started + rollout)))?;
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
        let episodes = tasks.iter().zip(first_slot..).take_while(|_| !self.budget.is_spent()).map(|(task, slot)| {
            // A held-out task has no pool, even if it shares its id with a trained one.
            let stores = self.state.stores.iter().filter(|_| !held_out);
            let pools =
                stores.filter_map(|(store, pools)| Some((store.clone(), pools.get(&task.id)?.clone()))).collect();
            let span = spans::episode(task, step, slot, held_out);
            Episode {
                task: task.clone(),
                step,
                slot,
                progress,
                held_out,
                run_seed: self.scenario.run.seed,
                pools,
                budget: self.budget.clone(),
                span,
            }
        });
        let mut done = first_slot;
        let tell = |done| (self.observer)(Event::Episodes { held_out, done, of: first_slot + tasks.len() });
        tell(done);
        let finished = || {
            done += 1;
            tell(done);
        };
        let visits = self.network.visit(episodes, finished).await;
        self.folder.record_cost(self.budget.spent())?;
        let visits = visits?;
        if visits.len() < tasks.len() || visits.iter().any(|visit| visit.skipped_for(Skip::OVER_BUDGET)) {
            self.save().await?;
            bail!(
                "stopped at run.max_cost, having spent {:.4}. Step {} is saved: raise the limit, and add --resume",
                self.budget.spent(),
                self.state.step
            );
        }
        Ok(visits)
    }

    /// Applies what the step's episodes staged, in slot order.
    async fn commit(&mut self, visits: &[Visit]) -> Result<Metrics> {
        let mut metrics = Metrics::default();
        // By model: the learner's name, and its lessons.
        let mut lessons: IndexMap<&String, (&str, Vec<Lesson>)> = IndexMap::new();
        for visit in visits {
            visit.tally(&mut metrics);
            let mut record = Record::of(visit, self.scenario);
            for (node, effect) in visit.effects() {
                let ports = &self.scenario.nodes[node].ports;
                let undeclared = || format!("node `{node}` staged an effect that its ports don't declare");
                match effect {
                    Effect::Learn { lesson, advantages } => {
                        let model = ports.trains.as_ref().with_context(undeclared)?;
                        lessons.entry(model).or_insert((node, Vec::new())).1.push(lesson.clone());
                        record.advantages.insert(node, advantages);
                    }
                    Effect::Decline => {
                        metrics.total("declined", 1.0);
                        record.declined = true;
                    }
                    Effect::Edit(edit) => {
                        let store = ports.store.as_ref().with_context(undeclared)?;
                        let pools = self.state.stores.entry(store.clone()).or_default();
                        let pool = pools.entry(visit.task.id.clone()).or_default();
                        let change = pool.apply(edit, self.scenario.stores[store].capacity.get());
                        let histories = self.state.histories.entry(store.clone()).or_default();
                        let history = histories.entry(visit.task.id.clone()).or_default();
                        metrics.absorb(&format!("{node}/"), &history.note(&change, visit.step));
                        record.pool_changes.insert(node, change);
                    }
                    Effect::Write(row) => {
                        self.folder.append(&data_file(ports.writes.as_ref().with_context(undeclared)?), row)?;
                        metrics.total(format!("{node}/rows"), 1.0);
                    }
                    Effect::Measure { .. } => {}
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

    /// Scores the held-out tasks if the last step waits for that, and logs it. Returns whether it is the best trained
    /// step so far. The episodes change nothing.
    async fn evaluate(&mut self) -> Result<bool> {
        let (Some(mut metrics), Some(source)) = (self.state.unevaluated.clone(), &self.scenario.eval_score) else {
            return Ok(false);
        };
        let started = Instant::now();
        let tasks = self.data.held_out.iter().collect::<Result<Vec<_>>>()?;
        let visits = self.visit(&tasks, 0, true, self.progress()).await?;
        DropGuard::new(visits.len(), self.scenario.run.max_dropped).admit(&visits).context("evaluation failed")?;
        let mut evaluation = Evaluation::new(self.scenario, source);
        visits.iter().try_for_each(|visit| self.folder.append(EVAL, &evaluation.add(visit)))?;
        self.trace.add(self.state.step, &visits, None)?;
        // Or the next step's arithmetic would depend on whether there had been an evaluation.
        for model in self.models.values() {
            model.commit(Vec::new()).await?;
        }
        metrics.absorb("eval/", &evaluation.metrics());
        metrics.total("eval/seconds", started.elapsed().as_secs_f64());
        let score = metrics.get("eval/score").context("no held-out task could be scored")?;
        let is_best = self.state.step > 0 && self.state.best.is_none_or(|(_, best)| score > best);
        self.state.best = if is_best { Some((self.state.step, score)) } else { self.state.best };
        self.state.unevaluated = None;
        self.log(&metrics)?;
        Ok(is_best)
    }

    fn log(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::Value::from(metrics.to_json());
        self.folder.append(METRICS, &line)?;
        self.folder.append_bytes(EVENTS, &tensorboard::scalars(self.clock.date(), self.state.step, metrics))?;
        info!(target: METRICS_TARGET, run = %self.folder.path.display(), metrics = %line);
        (self.observer)(Event::Committed { step: self.state.step, steps: self.steps(), metrics });
        Ok(())
    }

    async fn save(&mut self) -> Result<()> {
        (self.observer)(Event::Saving);
        let saved = async {
            (self.state.elapsed, self.state.trace_stride) = (self.clock.now(), self.trace.stride);
            self.state.log_lengths = self.folder.sync()?;
            if self.checkpoints.steps().contains(&self.state.step) {
                return self.checkpoints.amend(&self.state);
            }
            let begun = self.checkpoints.begin()?;
            for (name, model) in self.models.iter().filter(|(name, _)| self.scenario.models[*name].trainable) {
                self.state.versions.insert(name.clone(), model.save(begun.join(name)).await?);
            }
            self.checkpoints.finish(&begun, &self.state)
        };
        saved.await.context("can't write the checkpoint")
    }
}
