//! Turns held-out episodes into their records and their figures.

use indexmap::IndexMap;
use serde_json::{Value as Json, json};

use super::visit::Visit;
use crate::{
    Effect, Figure, Metrics, Value,
    scenario::{Scenario, Source},
};

/// The figure that is reported as `eval/score`.
pub const SCORE: &str = "score";

pub(super) struct Evaluation<'a> {
    scenario: &'a Scenario,
    source: &'a Source,
    figures: IndexMap<String, Vec<Figure>>,
    metrics: Metrics,
}

impl<'a> Evaluation<'a> {
    pub fn new(scenario: &'a Scenario, source: &'a Source) -> Self {
        Self { scenario, source, figures: IndexMap::new(), metrics: Metrics::default() }
    }

    /// Returns the episode's record.
    pub fn add(&mut self, visit: &Visit) -> Json {
        let scores = match visit.output(self.source).filter(|_| visit.dropped().is_none()) {
            Some(Value::Scores(scores)) => scores.to_vec(),
            Some(Value::Rewards(group)) => group.rewards.clone(),
            _ => Vec::new(),
        };
        // The scoring node's own figure, if it has one, stands in for the plain mean.
        let mut figures = IndexMap::from([(SCORE.to_owned(), Figure::mean(scores.iter().copied()))]);
        for (node, effect) in visit.effects() {
            let Effect::Measure { name, figure } = effect else { continue };
            let name = match name {
                Some(name) => format!("{node}.{name}"),
                None if node == self.source.node => SCORE.into(),
                None => node.into(),
            };
            figures.insert(name, figure.clone());
        }
        figures.values_mut().for_each(|figure| *figure = figure.clone().tagged(&visit.task.tags));

        visit.tally(&mut self.metrics);
        let mut record = visit.record(self.scenario);
        (record["score"], record["figures"]) = (scores.into(), json!(figures));
        figures.into_iter().for_each(|(name, figure)| self.figures.entry(name).or_default().push(figure));
        record
    }

    pub fn metrics(self) -> Metrics {
        let mut metrics = Metrics::default();
        for (name, tasks) in self.figures {
            let clip = tasks.iter().find_map(|task| task.clip);
            metrics.mean(name, Figure::ratio(tasks.iter().map(|task| [task.part, task.whole]), clip));
        }
        metrics.absorb("", &self.metrics);
        metrics
    }
}
