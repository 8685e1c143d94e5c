//! Scores answers that come from outside, any number of groups at once, with the models kept loaded.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    path::Path,
    rc::Rc,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use indexmap::IndexMap;
use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::Instant,
};

use super::{
    Launch,
    host::Report,
    models,
    network::Hosts,
    outcome::{Change, Outcome},
    visit::Visit,
};
use crate::{
    checkpoint::{Checkpoints, State},
    model::Model,
    run_folder::EpisodeRecord,
    runtime::{Stop, clock},
    scenario::{Reward, Store},
    telemetry::spans,
    types::{Budget, Episode, Failure, Given, Numbers, Stores, Task, Value},
};

type Listeners = RefCell<HashMap<usize, UnboundedSender<Report>>>;

pub struct Scorer {
    pub reward: Reward,
    /// By store, then by what its scope makes of a task.
    pub pools: RefCell<Stores>,
    models: IndexMap<String, Model>,
    hosts: Hosts,
    /// By slot, for each episode in flight.
    listeners: Rc<Listeners>,
    slots: Cell<usize>,
    budget: Budget,
}

pub struct Scored {
    /// Its `score` has the rewards.
    pub record: EpisodeRecord,
    /// The pools that it changed, as they now are.
    pub changed: Stores,
}

impl Scorer {
    /// Keeps the models loaded for as long as `work` takes, which may spawn tasks on this thread.
    pub fn with<T>(reward: Reward, work: impl AsyncFnOnce(Self) -> Result<T>) -> Result<T> {
        clock::block_on(false, async {
            let (scenario, nowhere) = (&reward.scenario, Path::new(""));
            let launch =
                Launch { folder: nowhere, resume: false, observer: &|_| {}, peers: None, stop: &Stop::default() };
            let models = models::load(&launch, scenario, &Checkpoints::of_run(nowhere), &mut State::default()).await?;
            let ((sender, mut reports), listeners) = (unbounded_channel::<Report>(), Rc::<Listeners>::default());
            let (hosts, by_slot, budget) =
                (Hosts::start(scenario, &models, &sender), listeners.clone(), Budget::default());
            actix::spawn(async move {
                while let Some(report) = reports.recv().await {
                    if let Some(listener) = by_slot.borrow().get(&report.episode.1) {
                        _ = listener.send(report);
                    }
                }
            });
            scenario.run.max_cost.into_iter().for_each(|most| budget.allow(most));
            let (pools, slots) = Default::default();
            work(Self { reward, pools, models, hosts, listeners, slots, budget }).await
        })
    }

    /// One episode, on the pools as they are when it begins. Only a whole group changes them.
    pub async fn score(&self, task: Arc<Task>, given: Given, step: u64, progress: f64) -> Result<Scored, Failure> {
        let Reward { scenario, source, held_out, .. } = &self.reward;
        let (slot, is_whole_group) = (self.slots.replace(self.slots.get() + 1), given.is_whole_group);
        let pool = |(name, store): (&String, &Store)| {
            Some((name.clone(), self.pools.borrow().get(name)?.get(store.scope.key(&task)?)?.clone()))
        };
        let episode = Arc::new(Episode {
            step,
            progress,
            held_out: *held_out,
            pools: scenario.stores.iter().filter_map(pool).collect(),
            budget: self.budget.clone(),
            span: spans::episode(&task, step, slot, *held_out),
            given: Some(given),
            ..Episode::outside_run(task, slot, scenario.run.seed)
        });
        let visit = self.visit(&episode).await?;
        if let Some((node, skip)) = visit.dropped() {
            return Err(Failure::skip(skip.cause, format!("node `{node}`: {}", skip.detail)));
        }

        let Outcome { mut record, changes, .. } = Outcome::of(&visit, scenario, *held_out)?;
        record.score = Some(Numbers(match visit.output(source) {
            Some(Value::Scores(scores)) => scores.to_vec(),
            Some(Value::Rewards(group)) => group.rewards.clone(),
            _ => return Err(anyhow!("`{}` gave no reward", source.node).into()),
        }));
        let (mut pools, mut changed) = (self.pools.borrow_mut(), Stores::new());
        for (node, change) in changes.into_iter().filter(|_| is_whole_group) {
            let Change::Edit { store, key, edit, .. } = change else { continue };
            let Store { capacity, similarity, .. } = scenario.stores[&store];
            let pool = pools.entry(store.clone()).or_default().entry(key.clone()).or_default();
            record.pool_changes.insert(node, pool.apply(&edit, capacity.get(), similarity));
            changed.entry(store).or_default().insert(key, pool.clone());
        }
        Ok(Scored { record, changed })
    }

    /// Every node reports, even after another has failed.
    async fn visit(&self, episode: &Arc<Episode>) -> Result<Visit> {
        let (nodes, start, (sender, mut received)) = (&self.reward.scenario.nodes, Instant::now(), unbounded_channel());
        self.listeners.borrow_mut().insert(episode.slot, sender);
        self.hosts.begin(episode);
        let mut reports = Vec::new();
        while reports.len() < nodes.len() {
            reports.push(received.recv().await.context("the actors have stopped")?);
        }
        self.listeners.borrow_mut().remove(&episode.slot);
        // There are no steps between which they could, and a failed verdict must be asked for again.
        for model in self.models.values() {
            model.forget_if_served().await?;
        }
        reports.sort_by_cached_key(|report| nodes.get_index_of(&*report.node));
        for report in &mut reports {
            if let Some(Err(Failure::Fatal(error))) =
                report.outcome.take_if(|outcome| matches!(outcome, Err(Failure::Fatal(_))))
            {
                return Err(error.context(format!("node `{}` failed on task `{}`", report.node, episode.task.id)));
            }
        }
        Ok(Visit::new(episode, start, reports))
    }
}
