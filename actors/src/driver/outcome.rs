//! All that a commit or an evaluation needs of a finished episode, in a form that can go to other ranks.

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{record, visit::Visit};
use crate::{
    role::Effect,
    run_folder::EpisodeRecord,
    scenario::{Scenario, Source},
    types::{Figure, Metrics, Numbers, PoolEdit, Question, TrainingBatch, Value},
};

/// The figure that is reported as `eval/score`.
pub const SCORE: &str = "score";

#[derive(Serialize, Deserialize)]
pub(super) struct Outcome {
    /// Less the changes to pools, which the commit adds.
    pub record: EpisodeRecord,
    pub metrics: Metrics,
    /// Each with its node, in the scenario's order.
    pub changes: Vec<(String, Change)>,
}

/// Each names what it changes.
#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    /// Its samples stay on their own rank.
    Learn {
        model: String,
        batch: TrainingBatch,
    },
    /// `key` names the pool, and `nested` is the place of the episode that asked, if that is within this one.
    Edit {
        store: String,
        key: String,
        edit: PoolEdit,
        nested: Option<usize>,
    },
    Bank {
        store: String,
        key: String,
        task: Question,
    },
    Write {
        file: String,
        row: serde_json::Value,
    },
}

impl Outcome {
    pub fn of(visit: &Visit, scenario: &Scenario, held_out: bool) -> Result<Self> {
        let mut outcome =
            Self { record: record::of(visit, scenario), metrics: Metrics::default(), changes: Vec::new() };
        visit.tally(&mut outcome.metrics);
        match scenario.eval_score.as_ref().filter(|_| held_out) {
            Some(source) => outcome.measure(visit, source),
            None => outcome.stage(visit, scenario)?,
        }
        Ok(outcome)
    }

    fn stage(&mut self, visit: &Visit, scenario: &Scenario) -> Result<()> {
        let within = visit.nested.iter().enumerate().filter(|_| visit.dropped().is_none());
        let within = within.flat_map(|(n, nested)| nested.effects().map(move |effect| (Some(n), effect)));
        for (nested, (node, effect)) in visit.effects().map(|effect| (None, effect)).chain(within) {
            let ports = &scenario.nodes[node].ports;
            let declared = |name: &Option<String>| {
                name.clone().with_context(|| format!("node `{node}` staged an effect that its ports don't declare"))
            };
            let key = |store: &String| scenario.stores[store].scope.key(&visit.task).unwrap_or_default().to_owned();
            let change = match effect {
                Effect::Learn { batch, advantages } => {
                    let record = if let Some(n) = nested { &mut self.record.nested[n] } else { &mut self.record };
                    record::add_advantages(record, scenario, node, advantages);
                    Change::Learn { model: declared(&ports.trains)?, batch: batch.clone() }
                }
                Effect::Edit(edit) => {
                    let store = declared(&ports.store)?;
                    Change::Edit { key: key(&store), store, edit: edit.clone(), nested }
                }
                Effect::Bank(task) => {
                    let store = declared(&ports.store)?;
                    Change::Bank { key: key(&store), store, task: task.clone() }
                }
                Effect::Write(row) => Change::Write { file: declared(&ports.writes)?, row: row.clone() },
                Effect::Decline => {
                    self.metrics.total("declined", 1.0);
                    self.record.declined = true;
                    continue;
                }
                Effect::Measure { .. } => continue,
            };
            self.changes.push((node.into(), change));
        }
        Ok(())
    }

    fn measure(&mut self, visit: &Visit, source: &Source) {
        let scores = Numbers(match visit.output(source).filter(|_| self.record.dropped.is_none()) {
            Some(Value::Scores(scores)) => scores.to_vec(),
            Some(Value::Rewards(group)) => group.rewards.clone(),
            _ => Vec::new(),
        });
        // The scoring node's own figure, if it has one, stands in for the plain mean.
        self.record.figures.insert(SCORE.into(), Figure::mean(scores.present()).tagged(&visit.task.tags));
        for (node, effect) in visit.effects() {
            let Effect::Measure { name, figure } = effect else { continue };
            let name = match name {
                Some(name) => format!("{node}.{name}"),
                None if node == source.node => SCORE.into(),
                None => node.into(),
            };
            self.record.figures.insert(name, figure.clone().tagged(&visit.task.tags));
        }
        self.record.score = Some(scores);
    }
}

/// An evaluation's figures, and then its episodes' own metrics.
pub(super) fn evaluate(outcomes: &[Outcome]) -> Metrics {
    let mut figures: IndexMap<&String, Vec<&Figure>> = IndexMap::new();
    for (name, figure) in outcomes.iter().flat_map(|outcome| &outcome.record.figures) {
        figures.entry(name).or_default().push(figure);
    }
    let mut metrics = Metrics::default();
    for (name, tasks) in figures {
        let clip = tasks.iter().find_map(|task| task.clip);
        metrics.mean(name, Figure::ratio(tasks.iter().map(|task| [task.part, task.whole]), clip));
    }
    outcomes.iter().for_each(|outcome| metrics.absorb("", &outcome.metrics));
    metrics
}
