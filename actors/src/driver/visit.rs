//! A finished episode.

use std::sync::Arc;

use indexmap::IndexMap;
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
    /// The episodes within it, by node and then by number.
    pub nested: Vec<Visit>,
}

impl Visit {
    pub fn new(episode: &Episode, start: Instant, mut reports: Vec<Report>) -> Self {
        let mut within: IndexMap<String, (Arc<Episode>, Vec<Report>)> = IndexMap::new();
        for (episode, report) in reports.iter_mut().flat_map(|report| report.nested.drain(..)) {
            within.entry(episode.task.id.clone()).or_insert((episode, Vec::new())).1.push(report);
        }
        within.sort_by_cached_key(|id, (episode, _)| {
            (id.rsplit_once('/').map(|(node, _)| node.to_owned()), episode.nested)
        });
        let nested = within.into_values().map(|(episode, reports)| {
            let periods = || reports.iter().filter_map(|report| Some(report.timing.as_ref()?.period));
            let period = Period {
                start: periods().map(|one| one.start).min().unwrap_or(start),
                end: periods().map(|one| one.end).max().unwrap_or(start),
            };
            Self::of(&episode, period, reports, Vec::new())
        });
        // A span ends when it was last left, however long it is held.
        drop(episode.span.enter());
        Self::of(episode, Period::since(start), reports, nested.collect())
    }

    fn of(episode: &Episode, period: Period, reports: Vec<Report>, nested: Vec<Self>) -> Self {
        let &Episode { ref task, step, slot, progress, ref span, .. } = episode;
        if let Some(failure) = reports.iter().find_map(|report| report.outcome.as_ref()?.as_ref().err()) {
            spans::record_failure(span, failure);
        }
        Self { task: task.clone(), step, slot, progress, period, span: span.clone(), reports, nested }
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
