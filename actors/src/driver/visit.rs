//! A finished episode, and its record in the run folder.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use crate::{
    Effect, Episode, Failure, Metrics, Skip, Task, Value,
    host::Report,
    scenario::{Scenario, Source},
};

pub(super) struct Visit {
    pub task: Arc<Task>,
    pub step: u64,
    pub slot: usize,
    /// In the scenario's order of nodes, not the order that they happened to finish in.
    reports: Vec<Report>,
}

impl Visit {
    pub fn new(episode: &Episode, reports: Vec<Report>) -> Self {
        Self { task: episode.task.clone(), step: episode.step, slot: episode.slot, reports }
    }

    /// The first node that skipped, and why.
    pub fn dropped(&self) -> Option<(&str, &Skip)> {
        self.reports.iter().find_map(|report| match &report.outcome {
            Some(Err(Failure::Skip(skip))) => Some((&*report.node, skip)),
            _ => None,
        })
    }

    pub fn skipped_for(&self, cause: &str) -> bool {
        self.reports
            .iter()
            .any(|report| matches!(&report.outcome, Some(Err(Failure::Skip(skip))) if skip.cause == cause))
    }

    /// What each node staged. A dropped episode has no effects.
    pub fn effects(&self) -> impl Iterator<Item = (&str, &Effect)> {
        let reports = if self.dropped().is_some() { &[] } else { self.reports.as_slice() };
        reports.iter().flat_map(|report| report.effects.iter().map(|effect| (&*report.node, effect)))
    }

    pub fn declined(&self) -> bool {
        self.effects().any(|(_, effect)| matches!(effect, Effect::Decline))
    }

    pub fn output(&self, source: &Source) -> Option<&Value> {
        self.outputs()
            .find(|(node, output, _)| *node == source.node && *output == source.output)
            .map(|(.., value)| value)
    }

    pub fn tally(&self, metrics: &mut Metrics) {
        metrics.total("episodes", f64::from(self.dropped().is_none()));
        metrics.total("dropped", f64::from(self.dropped().is_some()));
        if let Some((_, skip)) = self.dropped() {
            metrics.total(format!("dropped/{}", skip.cause), 1.0);
        }
        for report in &self.reports {
            report.metrics.get("cost").into_iter().for_each(|cost| metrics.total("cost", cost));
            metrics.absorb(&format!("{}/", report.node), &report.metrics);
        }
    }

    /// Every value that a node sent, filed by its kind.
    pub fn record(&self, scenario: &Scenario) -> Json {
        let (mut answers, mut proposals) = (Vec::new(), Vec::new());
        let mut record = json!({
            "step": self.step, "slot": self.slot, "task": self.task.id, "question": self.task.question(),
            "answers": [], "proposals": [],
        });
        for (node, output, value) in self.outputs() {
            let Value::Samples(samples) = value else {
                record[value.kind().to_string()][scenario.label(node, output)] = json!(value);
                continue;
            };
            for sample in samples.iter() {
                let mut entry = json!(sample);
                entry["node"] = node.into();
                if sample.is_answer { answers.push(entry) } else { proposals.push(entry) }
            }
        }
        (record["answers"], record["proposals"]) = (answers.into(), proposals.into());
        if let Some((node, skip)) = self.dropped() {
            record["dropped"] = json!({ "node": node, "cause": skip.cause, "detail": skip.detail });
        }
        record
    }

    fn outputs(&self) -> impl Iterator<Item = (&str, usize, &Value)> {
        self.reports.iter().flat_map(|report| {
            let values = report.outcome.iter().flatten().flatten();
            values.enumerate().map(|(output, value)| (&*report.node, output, value))
        })
    }
}
