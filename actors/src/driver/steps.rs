//! The run's loop: begins steps, gathers their episodes, and pauses to evaluate and to checkpoint.

use std::{
    collections::{HashSet, VecDeque},
    num::NonZeroU64,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use tokio::time::Instant;
use tracing::{Instrument, Span, info_span};

use super::{
    Event, Launch, Review, answers,
    dropped::DropGuard,
    logs::Logs,
    network::Network,
    outcome::{self, Outcome},
    ranks::{Halt, Ranks},
    schedule::Schedule,
    visit::Visit,
};
use crate::{
    checkpoint::{Checkpoints, Position, State},
    data::Dataset,
    model::{Digests, Model, digests::within},
    run_folder::{EVAL, MODEL},
    runtime::settle::settled,
    scenario::Scenario,
    telemetry::timing::Period,
    types::{Episode, Metrics, Skip, Task},
};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(600);
/// Where checkpoints come as often as they can be afforded: the work between two, as a multiple of one.
const WORK_PER_CHECKPOINT: u32 = 20;

pub(super) struct Driver<'a> {
    pub scenario: &'a Scenario,
    pub data: &'a Dataset,
    pub launch: Launch<'a>,
    pub review: &'a dyn Fn() -> Review,
    pub ranks: Ranks<'a>,
    /// Only the first rank has them.
    pub logs: Option<Logs>,
    pub checkpoints: Checkpoints,
    pub models: IndexMap<String, Model>,
    pub network: Network<'a>,
    pub schedule: Schedule<'a>,
    /// Always as of the last commit, so it can be saved whatever is in flight.
    pub state: State,
    pub saved_step: Option<u64>,
    /// The steps after `state.step` whose episodes are in flight. Without `lag` there is at most one.
    pub begun: VecDeque<Begun>,
}

pub(super) struct Begun {
    tasks: HashSet<usize>,
    /// Past its tasks.
    position: Position,
    /// How many commits its samples will be behind.
    staleness: usize,
}

fn is_due(step: u64, every: Option<NonZeroU64>) -> bool {
    every.is_some_and(|every| step % every == 0)
}

impl Driver<'_> {
    pub async fn run(mut self) -> Result<State> {
        let run = &self.scenario.run;
        (self.launch.observer)(Event::Started { step: self.state.step, steps: self.steps() });
        let is_best = self.evaluate().await?;
        if is_best || self.state.step == self.steps() {
            self.save().await?;
        }

        // A small batch is judged together with those before it, so that one unlucky task can't stop the run.
        let planned = run.batch.get().min(self.data.train.len()).saturating_mul(self.steps() as usize);
        let mut guard = DropGuard::new(run.batch.get().max(32).min(planned), run.max_dropped);
        // On the real clock, since it is real work that a crash would lose.
        let (mut last_saved, mut is_overdue) = (std::time::Instant::now(), false);
        let mut interval = self.checkpoint_interval(None);
        while self.state.step < self.steps() {
            if let Some(why) = self.ranks.all_gather_object((self.review)().stop)?.swap_remove(0) {
                self.abandon().await?;
                bail!("{why}\nStep {} is saved in {}", self.state.step, self.launch.folder.display());
            }
            let started = Instant::now();
            self.begin_steps(is_overdue)?;
            if self.begun.len() > 1 {
                // The new step's requests go before the next update. Otherwise steps bunch up, and are judged together
                // while the device is idle.
                settled().await;
            }
            let metrics = self.step(started, &mut guard).await?;
            let (step, is_last) = (self.state.step, self.state.step == self.steps());
            if self.scenario.eval.as_ref().is_some_and(|eval| is_last || is_due(step, eval.every)) {
                self.state.unevaluated = Some(metrics);
            } else {
                self.log(&metrics)?;
                self.check_best(&metrics, false).await?;
            }
            let is_best = self.evaluate().await?;
            is_overdue =
                self.ranks.all_gather_object(run.checkpoint_every.is_none() && last_saved.elapsed() >= interval)?[0];
            if self.begun.is_empty() && (is_last || is_best || is_overdue || is_due(step, run.checkpoint_every)) {
                let began = std::time::Instant::now();
                self.save().await.map_err(|error| self.with_last_saved(error))?;
                interval = self.checkpoint_interval(Some(began.elapsed()));
                (last_saved, is_overdue) = (std::time::Instant::now(), false);
            }
        }
        self.ranks.lead(|| {
            self.logs.iter().try_for_each(|logs| logs.trace.finish())?;
            self.checkpoints.export(&self.state, &self.launch.folder.join(MODEL)).context("can't export the model")
        })?;
        Ok(self.state)
    }

    /// A model that is trained on a server can't be saved once that is lost. So it is saved after its first step, and
    /// then as often as the last checkpoint's `length` allows, unless that would keep steps from overlapping.
    fn checkpoint_interval(&self, length: Option<Duration>) -> Duration {
        let is_remote = self.scenario.models.values().any(|spec| spec.trainable && spec.policy.is_served());
        match length.map(|length| length * WORK_PER_CHECKPOINT) {
            _ if !is_remote => CHECKPOINT_INTERVAL,
            Some(work) if self.scenario.run.lag > 0 => work.max(CHECKPOINT_INTERVAL),
            work => work.unwrap_or_default(),
        }
    }

    fn steps(&self) -> u64 {
        self.state.step + self.schedule.steps_left(self.state.step, self.state.position)
    }

    /// Begins the next step, and as many after it as `lag` allows. None is begun across an evaluation or a
    /// checkpoint, or while one of its tasks awaits a commit.
    fn begin_steps(&mut self, is_checkpoint_overdue: bool) -> Result<()> {
        let (run, eval) = (&self.scenario.run, self.scenario.eval.as_ref());
        while self.begun.len() <= run.lag {
            let before = self.state.step + self.begun.len() as u64;
            let mut position = self.begun.back().map_or(self.state.position, |last| self.schedule.after(last.position));
            let pauses = is_checkpoint_overdue
                || is_due(before, run.checkpoint_every)
                || is_due(before, eval.and_then(|eval| eval.every));
            if self.schedule.steps_left(before, position) == 0 || (pauses && !self.begun.is_empty()) {
                break;
            }
            let tasks = self.schedule.take(&mut position, run.batch.get());
            if self.begun.iter().any(|earlier| tasks.iter().any(|task| earlier.tasks.contains(task))) {
                break;
            }
            self.admit(before + 1, false, 0, &tasks)?;
            self.begun.push_back(Begun { tasks: tasks.into_iter().collect(), position, staleness: self.begun.len() });
        }
        Ok(())
    }

    /// Finishes the oldest step that was begun.
    async fn step(&mut self, started: Instant, guard: &mut DropGuard) -> Result<Metrics> {
        let (run, step) = (&self.scenario.run, self.state.step + 1);
        let Begun { mut position, staleness, .. } = self.begun.pop_front().context("no step was begun")?;
        let batch = run.batch.get();
        let most = batch.saturating_add(run.max_refill.unwrap_or(batch.saturating_mul(2)));
        let (mut visits, mut outcomes) = (Vec::new(), Vec::new());
        loop {
            outcomes.extend(self.collect(step, false, &mut visits).await?);
            let declined = outcomes.iter().filter(|outcome| outcome.record.declined).count();
            // Later steps have already taken the tasks that would follow.
            ensure!(
                run.lag == 0 || declined == 0 || most == batch,
                "a step can't be refilled under run.lag; set run.max_refill = 0"
            );
            let tasks =
                self.schedule.take(&mut position, (batch + declined - outcomes.len()).min(most - outcomes.len()));
            if tasks.is_empty() {
                break;
            }
            self.admit(step, false, outcomes.len(), &tasks)?;
        }
        if let Err(error) = guard.admit(&outcomes) {
            return Err(self.fail(error).await);
        }
        let (rollout, answers) = (started.elapsed(), answers::measure(&outcomes));

        (self.state.step, self.state.position) = (step, self.schedule.after(position));
        let span = info_span!("commit", rubrium.step = step as i64);
        for visit in &visits {
            span.follows_from(&visit.span);
            visit.span.follows_from(&span);
        }
        let committed = self.commit(outcomes, staleness > 0).instrument(span).await;
        let committed = committed.map_err(|error| self.with_last_saved(error))?;
        self.logs
            .iter_mut()
            .try_for_each(|logs| logs.trace.add(step, &visits, Some(Period::since(started + rollout))))?;
        let mut metrics = Metrics::default();
        metrics.total("step", step as f64);
        metrics.total("step_seconds", started.elapsed().as_secs_f64());
        metrics.total("rollout_seconds", rollout.as_secs_f64());
        if run.lag > 0 {
            metrics.total("staleness", staleness as f64);
        }
        metrics.absorb("", &committed);
        metrics.absorb("", &answers);
        Ok(metrics)
    }

    /// Hands the network this rank's share of some tasks.
    fn admit(&mut self, step: u64, held_out: bool, first_slot: usize, tasks: &[usize]) -> Result<()> {
        let progress = (step - u64::from(!held_out)) as f64 / self.steps().max(1) as f64;
        let episode = |(&task, slot): (&usize, usize)| {
            let task: Arc<Task> = if held_out { &self.data.held_out } else { &self.data.train }.get(task)?;
            // A held-out task has no pool, even if it shares its id with a trained one.
            let keys = || {
                self.scenario
                    .stores
                    .iter()
                    .filter(|_| !held_out)
                    .filter_map(|(name, store)| Some((name, store.scope.key(&task)?)))
            };
            let State { stores, banks, .. } = &self.state;
            let pools =
                keys().filter_map(|(store, key)| Some((store.clone(), stores.get(store)?.get(key)?.clone()))).collect();
            let banks =
                keys().filter_map(|(store, key)| Some((store.clone(), banks.get(store)?.get(key)?.clone()))).collect();
            let (run_seed, budget) = (self.scenario.run.seed, self.ranks.budget.clone());
            Ok(Episode {
                task,
                step,
                slot,
                nested: None,
                progress,
                held_out,
                run_seed,
                pools,
                banks,
                budget,
                span: Span::none(),
                given: None,
            })
        };
        let own = tasks.iter().zip(first_slot..).filter(|(_, slot)| self.ranks.owns(*slot));
        self.network.admit(step, own.map(episode).collect::<Result<_>>()?);
        Ok(())
    }

    /// Waits for the episodes that were admitted for a step, on every rank. This rank's are added to `visits`.
    async fn collect(&mut self, step: u64, held_out: bool, visits: &mut Vec<Visit>) -> Result<Vec<Outcome>> {
        let Launch { observer, stop, folder, .. } = self.launch;
        let finished = tokio::select! {
            biased;
            () = stop.asked() => Ok(None),
            finished = self.network.finish(step, held_out, observer) => finished,
        };
        let own = match finished {
            // Ctrl-C also reaches child processes, whose deaths are then no news.
            _ if stop.is_asked() => Err(Halt::Asked),
            Ok(Some(done)) if !done.iter().any(|visit| visit.skipped_for(Skip::OVER_BUDGET)) => {
                let outcomes: Result<_> =
                    done.iter().map(|visit| Outcome::of(visit, self.scenario, held_out)).collect();
                visits.extend(done);
                outcomes.map_err(|error| Halt::Failed(format!("{error:#}")))
            }
            Ok(_) => Err(Halt::OverBudget),
            Err(error) => Err(Halt::Failed(format!("{error:#}"))),
        };
        let pooled = self.ranks.pool(own)?;
        self.logs.iter().try_for_each(|logs| logs.folder.record_cost(self.ranks.spent()))?;
        let (why, first) = match pooled {
            Ok(outcomes) => return Ok(outcomes),
            Err(Halt::Failed(error)) => return Err(self.fail(anyhow!(error)).await),
            Err(Halt::Asked) => ("stopped by a signal".into(), ""),
            Err(Halt::OverBudget) => {
                (format!("stopped at run.max_cost, having spent {:.4}", self.ranks.spent()), "raise it and ")
            }
        };
        self.abandon().await?;
        Err(anyhow!(
            "{why}. Step {} is saved in {}. To go on, {first}run the same command with --resume",
            self.state.step,
            folder.display()
        ))
    }

    /// Keeps the steps that an episode's failure would otherwise lose.
    async fn fail(&mut self, error: Error) -> Error {
        if self.state.step > self.saved_step.unwrap_or(0) {
            _ = self.abandon().await;
        }
        self.with_last_saved(error)
    }

    fn with_last_saved(&self, error: Error) -> Error {
        match self.saved_step {
            Some(step @ 1..) => anyhow!("{error:#}\nStep {step} is saved, and --resume goes on from it"),
            _ => error,
        }
    }

    /// Saves the last commit, and lets the episodes in flight spend no more.
    async fn abandon(&mut self) -> Result<()> {
        self.ranks.budget.allow(0.0);
        self.save().await
    }

    /// Scores the held-out tasks if the last step waits for that, and logs it. Returns whether it is the best trained
    /// step so far. The episodes change nothing.
    async fn evaluate(&mut self) -> Result<bool> {
        let Some(mut metrics) = self.state.unevaluated.clone() else { return Ok(false) };
        let (started, step, mut visits) = (Instant::now(), self.state.step, Vec::new());
        self.admit(step, true, 0, &Vec::from_iter(0..self.data.held_out.len()))?;
        let outcomes = self.collect(step, true, &mut visits).await?;
        metrics.absorb("eval/", &outcome::evaluate(&outcomes));
        metrics.absorb("eval/", &answers::measure(&outcomes));
        let admitted = DropGuard::new(outcomes.len(), self.scenario.run.max_dropped).admit(&outcomes);
        if let Err(error) = admitted.and_then(|()| metrics.get("eval/score").context("no task could be scored")) {
            return Err(self.fail(error.context("evaluation failed")).await);
        }
        outcomes.iter().try_for_each(|outcome| self.write(EVAL, &outcome.record))?;
        self.logs.iter_mut().try_for_each(|logs| logs.trace.add(step, &visits, None))?;
        // Or the next step's arithmetic would depend on whether there had been an evaluation.
        for model in self.models.values() {
            model.commit(Vec::new(), false).await?;
        }
        metrics.total("eval/seconds", started.elapsed().as_secs_f64());
        let offered = self.scenario.eval.as_ref().and_then(|eval| Some((eval, metrics.get(&eval.best.metric)?)));
        let is_best = offered.is_some_and(|(eval, value)| self.state.offer_best(eval, step, value));
        self.state.unevaluated = None;
        self.log(&metrics)?;
        self.check_best(&metrics, true).await?;
        Ok(is_best)
    }

    /// Fails as soon as it shows that `eval.best` names no metric. A step that lost all its episodes shows nothing.
    async fn check_best(&mut self, metrics: &Metrics, is_evaluated: bool) -> Result<()> {
        let Some(eval) = self.scenario.eval.as_ref().filter(|_| self.scenario.has_steps()) else { return Ok(()) };
        let is_due =
            if eval.best.metric.starts_with("eval/") { is_evaluated } else { metrics.get("episodes") > Some(0.0) };
        if is_due && self.state.best.is_none() && metrics.get(&eval.best.metric).is_none() {
            return Err(self.fail(anyhow!(eval.best.unknown(metrics.iter().map(|(name, _)| name)))).await);
        }
        Ok(())
    }

    fn log(&mut self, metrics: &Metrics) -> Result<()> {
        self.logs.iter_mut().try_for_each(|logs| logs.metrics(self.state.step, metrics))?;
        (self.launch.observer)(Event::Committed { step: self.state.step, steps: self.steps(), metrics });
        Ok(())
    }

    async fn save(&mut self) -> Result<()> {
        (self.launch.observer)(Event::Saving);
        let saved = async {
            self.ranks.lead(|| self.logs.iter().try_for_each(|logs| logs.mark(&mut self.state)))?;
            if self.saved_step == Some(self.state.step) {
                return self.ranks.lead(|| self.checkpoints.amend(&self.state));
            }
            self.ranks.lead(|| self.checkpoints.begin(self.state.step))?;
            let written = self.save_models().await?;
            let latest = self.scenario.run.keep_checkpoints.get();
            self.ranks.lead(|| self.checkpoints.finish(&self.state, written, latest, &(self.review)().pinned))
        };
        saved.await.context("can't write the checkpoint")?;
        self.saved_step = Some(self.state.step);
        Ok(())
    }

    /// Every rank writes its share. Returns the files that any of them has hashed.
    async fn save_models(&mut self) -> Result<Digests> {
        let (partial, mut written) = (self.checkpoints.partial(self.state.step), Digests::new());
        for (name, model) in self.models.iter().filter(|(name, _)| self.scenario.models[*name].trainable) {
            let saved = model.save(partial.join(name)).await;
            let saved = saved.and_then(|(version, files)| Ok((version, within(&partial, files)?)));
            for (version, files) in self.ranks.all_gather_results(saved)? {
                self.state.versions.insert(name.clone(), version);
                written.extend(files);
            }
        }
        Ok(written)
    }
}
