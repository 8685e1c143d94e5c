//! The running actors of a scenario, and the passage of episodes through them.

use std::{collections::HashMap, sync::Arc};

use actix::{Actor, Addr};
use anyhow::{Context, Result};
use indexmap::IndexMap;
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::Instant,
};

use super::visit::Visit;
use crate::{
    Episode, Failure,
    host::{Consumer, Delivery, Host, Report, Wiring},
    model::Model,
    scenario::Scenario,
    settle,
};

pub(super) struct Network<'a> {
    scenario: &'a Scenario,
    hosts: HashMap<&'a str, Addr<Host>>,
    reports: UnboundedReceiver<Report>,
}

impl<'a> Network<'a> {
    pub fn start(scenario: &'a Scenario, models: &IndexMap<String, Model>) -> Self {
        let (sender, reports) = unbounded_channel();
        let mut hosts = HashMap::new();
        let mut consumers: HashMap<&str, Vec<Consumer>> = HashMap::new();
        // Last first, so that a node's consumers have addresses by the time it starts.
        for (name, node) in scenario.nodes.iter().rev() {
            let host = Host::new(Wiring {
                name: name.as_str().into(),
                node: node.clone(),
                models: node.ports.models().map(|model| (model.clone(), models[model].clone())).collect(),
                eval: scenario.eval.clone(),
                consumers: consumers.remove(name.as_str()).unwrap_or_default(),
                reports: sender.clone(),
            })
            .start();
            for (input, source) in node.inputs.values().enumerate() {
                let consumer = Consumer { output: source.output, input, node: node.clone(), host: host.clone() };
                consumers.entry(&source.node).or_default().push(consumer);
            }
            hosts.insert(name.as_str(), host);
        }
        Self { scenario, hosts, reports }
    }

    /// Runs episodes, a window of them at a time, and returns them in slot order. `finished` hears of each.
    pub async fn visit(
        &mut self,
        mut episodes: impl Iterator<Item = Episode>,
        mut finished: impl FnMut(),
    ) -> Result<Vec<Visit>> {
        let mut in_flight: HashMap<usize, (Arc<Episode>, Instant, Vec<Report>)> = HashMap::new();
        let firings =
            [false, true].map(|held_out| self.scenario.nodes.values().filter(|node| node.fires(held_out)).count());
        let mut visits = Vec::new();
        loop {
            for episode in episodes.by_ref().take(self.scenario.run.window.get() - in_flight.len()).map(Arc::new) {
                for (name, node) in &self.scenario.nodes {
                    if node.inputs.is_empty() && node.fires(episode.held_out) {
                        self.hosts[name.as_str()].do_send(Delivery { episode: episode.clone(), parcel: None });
                    }
                }
                in_flight.insert(episode.slot, (episode, Instant::now(), Vec::new()));
            }
            if in_flight.is_empty() {
                visits.sort_by_key(|visit: &Visit| visit.slot);
                return Ok(visits);
            }

            let report = self.reports.recv().await.context("the actors have stopped")?;
            settle::beat();
            let (episode, start, mut reports) = in_flight.remove(&report.slot).context("a node reported twice")?;
            if let Some(Err(Failure::Fatal(error))) = report.outcome {
                return Err(error.context(format!("node `{}` failed on task `{}`", report.node, episode.task.id)));
            }
            reports.push(report);
            if reports.len() < firings[usize::from(episode.held_out)] {
                in_flight.insert(episode.slot, (episode, start, reports));
            } else {
                reports.sort_by_cached_key(|report| self.scenario.nodes.get_index_of(&*report.node));
                visits.push(Visit::new(&episode, start, reports));
                finished();
            }
        }
    }
}
