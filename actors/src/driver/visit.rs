//! A finished episode.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::Span;

use crate::{
    driver::host::Report,
    role::Effect,
    scenario::Source,
    telemetry::{
        spans,
        timing::{Period, Timing},
    },
    types::{Episode, Failure, Metrics, Skip, Task, Value},
};

pub(super) struct Visit {
    pub task: Arc<Task>,
    pub step: u64,
    pub slot: usize,
    pub progress: f64,
    pub period: Period,
    /// Held until the commit, so that the two can be linked.
    pub span: Span,
    /// In the scenario's order of nodes, not the order that they happened to finish in.
    reports: Vec<Report>,
}

impl Visit {
    pub fn new(episode: &Episode, start: Instant, reports: Vec<Report>) -> Self {
        let &Episode { ref task, step, slot, progress, ref span, .. } = episode;
        if let Some(failure) = reports.iter().find_map(|report| report.outcome.as_ref()?.as_ref().err()) {
            spans::record_failure(span, failure);
        }
        // A span ends when it was last left, however long it is held.
        drop(span.enter());
        Self { task: task.clone(), step, slot, progress, period: Period::since(start), span: span.clone(), reports }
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
            metrics.absorb(&[&report.node, "/"].concat(), &report.metrics);
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.reports.iter().map(|report| &*report.node)
    }

    pub fn timings(&self) -> impl Iterator<Item = (&str, &Timing)> {
        self.reports.iter().filter_map(|report| Some((&*report.node, report.timing.as_ref()?)))
    }

    pub fn outputs(&self) -> impl Iterator<Item = (&str, usize, &Value)> {
        self.reports.iter().flat_map(|report| {
            let values = report.outcome.iter().flatten().flatten();
            values.enumerate().map(|(output, value)| (&*report.node, output, value))
        })
    }
}
