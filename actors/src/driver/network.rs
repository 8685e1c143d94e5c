//! The running actors of a scenario, and the passage of episodes through them.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use actix::{Actor, Addr};
use anyhow::{Context, Result};
use indexmap::IndexMap;
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::{Instant, timeout},
};

use super::{Event, stall, visit::Visit};
use crate::{
    driver::host::{Consumer, Delivery, Host, Report, Wiring},
    model::Model,
    runtime::{clock, settle},
    scenario::{Node, Scenario},
    telemetry::spans,
    types::{Episode, Failure},
};

pub(super) struct Network<'a> {
    scenario: &'a Scenario,
    hosts: Hosts,
    reports: UnboundedReceiver<Report>,
    /// How many nodes fire in a trained episode, and in a held-out one.
    firings: [usize; 2],
    /// By step.
    rollouts: HashMap<u64, Rollout>,
}

#[derive(Default)]
struct Rollout {
    waiting: VecDeque<Episode>,
    /// By slot.
    in_flight: BTreeMap<usize, InFlight>,
    visits: Vec<Visit>,
}

pub(super) struct InFlight {
    pub episode: Arc<Episode>,
    pub reports: Vec<Report>,
    start: Instant,
}

/// An actor for each node, in the scenario's order.
pub(super) struct Hosts(Vec<(Rc<Node>, Addr<Host>)>);

impl Hosts {
    pub fn start(scenario: &Scenario, models: &IndexMap<String, Model>, reports: &UnboundedSender<Report>) -> Self {
        let mut hosts = Vec::new();
        let mut consumers: HashMap<&str, Vec<Consumer>> = HashMap::new();
        // Last first, so that a node's consumers have addresses by the time it starts.
        for (name, node) in scenario.nodes.iter().rev() {
            let host = Host::new(Wiring {
                name: name.as_str().into(),
                node: node.clone(),
                is_trained: scenario.is_trained(name),
                has_steps: scenario.has_steps(),
                models: node
                    .ports
                    .models()
                    .filter_map(|name| Some((name.clone(), models.get(name)?.clone())))
                    .collect(),
                eval: scenario.eval.clone(),
                consumers: consumers.remove(name.as_str()).unwrap_or_default(),
                reports: reports.clone(),
            })
            .start();
            for (input, source) in node.inputs.values().enumerate() {
                let consumer = Consumer { output: source.output, input, node: node.clone(), host: host.clone() };
                consumers.entry(&source.node).or_default().push(consumer);
            }
            hosts.push((node.clone(), host));
        }
        Self(hosts.into_iter().rev().collect())
    }

    /// Starts the nodes that have no inputs.
    pub fn begin(&self, episode: &Arc<Episode>) {
        for (_, host) in self.0.iter().filter(|(node, _)| node.inputs.is_empty() && node.fires(episode.held_out)) {
            host.do_send(Delivery { episode: episode.clone(), parcel: None });
        }
    }
}

impl<'a> Network<'a> {
    pub fn start(scenario: &'a Scenario, models: &IndexMap<String, Model>) -> Self {
        let (sender, reports) = unbounded_channel();
        let hosts = Hosts::start(scenario, models, &sender);
        let firings = [false, true].map(|held_out| scenario.nodes.values().filter(|node| node.fires(held_out)).count());
        Self { scenario, hosts, reports, firings, rollouts: HashMap::new() }
    }

    /// Starts a step's episodes, a window of them at a time.
    pub fn admit(&mut self, step: u64, episodes: VecDeque<Episode>) {
        self.rollouts.insert(step, Rollout { waiting: episodes, ..Rollout::default() });
        self.fill_window(step);
    }

    /// Lets every step go on until this one's episodes are done, and returns them in slot order. `None` if the budget
    /// ran out before they could all start.
    pub async fn finish(&mut self, step: u64, held_out: bool, observer: &dyn Fn(Event)) -> Result<Option<Vec<Visit>>> {
        let mut told = None;
        loop {
            let Rollout { waiting, in_flight, visits } = &self.rollouts[&step];
            if told.replace(visits.len()) != Some(visits.len()) {
                observer(Event::Episodes {
                    held_out,
                    done: visits.len(),
                    of: waiting.len() + in_flight.len() + visits.len(),
                });
            }
            if in_flight.is_empty() {
                let Rollout { waiting, mut visits, .. } = self.rollouts.remove(&step).unwrap_or_default();
                visits.sort_by_key(|visit| visit.slot);
                return Ok(waiting.is_empty().then_some(visits));
            }
            let patience = Duration::from_secs_f64(self.scenario.run.stall_after);
            // A virtual clock would jump straight to the end of any wait.
            let report = if clock::is_virtual() {
                Ok(self.reports.recv().await)
            } else {
                timeout(patience, self.reports.recv()).await
            };
            match report {
                Ok(report) => self.receive(report.context("the actors have stopped")?)?,
                Err(_) => observer(Event::Stalled(&stall::describe(self.scenario, in_flight.values()))),
            }
        }
    }

    fn receive(&mut self, report: Report) -> Result<()> {
        settle::beat();
        let (step, slot) = report.episode;
        let rollout = self.rollouts.get_mut(&step).context("a node reported too late")?;
        let InFlight { episode, reports, start } = rollout.in_flight.get_mut(&slot).context("a node reported twice")?;
        if let Some(Err(Failure::Fatal(error))) = report.outcome {
            return Err(error.context(format!("node `{}` failed on task `{}`", report.node, episode.task.id)));
        }
        reports.push(report);
        if reports.len() == self.firings[usize::from(episode.held_out)] {
            reports.sort_by_cached_key(|report| self.scenario.nodes.get_index_of(&*report.node));
            rollout.visits.push(Visit::new(episode, *start, std::mem::take(reports)));
            rollout.in_flight.remove(&slot);
            self.fill_window(step);
        }
        Ok(())
    }

    fn fill_window(&mut self, step: u64) {
        let Rollout { waiting, in_flight, .. } = self.rollouts.entry(step).or_default();
        while in_flight.len() < self.scenario.run.window.get()
            && waiting.front().is_some_and(|next| !next.budget.is_spent())
        {
            let Some(mut episode) = waiting.pop_front() else { return };
            episode.span = spans::episode(&episode.task, step, episode.slot, episode.held_out);
            let episode = Arc::new(episode);
            self.hosts.begin(&episode);
            in_flight.insert(episode.slot, InFlight { episode, reports: Vec::new(), start: Instant::now() });
        }
    }
}
