//! All that a commit or an evaluation needs of a finished episode, in a form that can go to other ranks.

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{record::Record, visit::Visit};
use crate::{
    role::Effect,
    scenario::{Scenario, Source},
    types::{Figure, Lesson, Metrics, PoolEdit, Value},
};

/// The figure that is reported as `eval/score`.
pub const SCORE: &str = "score";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub slot: usize,
    pub task: String,
    /// Its line in the log, less the changes to pools.
    pub record: String,
    pub metrics: Metrics,
    /// The node that dropped it, and why.
    pub dropped: Option<(String, String)>,
    pub declined: bool,
    /// Each with its node, in the scenario's order.
    pub changes: Vec<(String, Change)>,
    pub figures: IndexMap<String, Figure>,
}

/// Each names what it changes.
#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    /// Its samples stay on their own rank.
    Learn {
        model: String,
        lesson: Lesson,
    },
    Edit {
        store: String,
        edit: PoolEdit,
    },
    Write {
        file: String,
        row: serde_json::Value,
    },
}

impl Outcome {
    pub fn of(visit: &Visit, scenario: &Scenario, held_out: bool) -> Result<Self> {
        let dropped = visit.dropped().map(|(node, skip)| (node.into(), skip.detail.clone()));
        let mut outcome = Self { slot: visit.slot, task: visit.task.id.clone(), dropped, ..Self::default() };
        let mut record = Record::of(visit, scenario);
        visit.tally(&mut outcome.metrics);
        match scenario.eval_score.as_ref().filter(|_| held_out) {
            Some(source) => outcome.measure(visit, source, &mut record),
            None => outcome.stage(visit, scenario, &mut record)?,
        }
        outcome.record = serde_json::to_string(&record)?;
        Ok(outcome)
    }

    fn stage<'a>(&mut self, visit: &'a Visit, scenario: &Scenario, record: &mut Record<'a>) -> Result<()> {
        for (node, effect) in visit.effects() {
            let ports = &scenario.nodes[node].ports;
            let declared = |name: &Option<String>| {
                name.clone().with_context(|| format!("node `{node}` staged an effect that its ports don't declare"))
            };
            let change = match effect {
                Effect::Learn { lesson, advantages } => {
                    record.advantages.insert(node, advantages);
                    Change::Learn { model: declared(&ports.trains)?, lesson: lesson.clone() }
                }
                Effect::Edit(edit) => Change::Edit { store: declared(&ports.store)?, edit: edit.clone() },
                Effect::Write(row) => Change::Write { file: declared(&ports.writes)?, row: row.clone() },
                Effect::Decline => {
                    self.metrics.total("declined", 1.0);
                    (self.declined, record.declined) = (true, true);
                    continue;
                }
                Effect::Measure { .. } => continue,
            };
            self.changes.push((node.into(), change));
        }
        Ok(())
    }

    fn measure(&mut self, visit: &Visit, source: &Source, record: &mut Record) {
        let scores = match visit.output(source).filter(|_| self.dropped.is_none()) {
            Some(Value::Scores(scores)) => scores.to_vec(),
            Some(Value::Rewards(group)) => group.rewards.clone(),
            _ => Vec::new(),
        };
        // The scoring node's own figure, if it has one, stands in for the plain mean.
        let scored = scores.iter().copied().filter(|score| !score.is_nan());
        self.figures.insert(SCORE.into(), Figure::mean(scored).tagged(&visit.task.tags));
        for (node, effect) in visit.effects() {
            let Effect::Measure { name, figure } = effect else { continue };
            let name = match name {
                Some(name) => format!("{node}.{name}"),
                None if node == source.node => SCORE.into(),
                None => node.into(),
            };
            self.figures.insert(name, figure.clone().tagged(&visit.task.tags));
        }
        (record.score, record.figures) = (Some(scores), self.figures.clone());
    }
}

/// An evaluation's figures, and then its episodes' own metrics.
pub(super) fn evaluate(outcomes: &[Outcome]) -> Metrics {
    let mut figures: IndexMap<&String, Vec<&Figure>> = IndexMap::new();
    for (name, figure) in outcomes.iter().flat_map(|outcome| &outcome.figures) {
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
