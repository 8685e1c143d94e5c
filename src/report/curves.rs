//! A run's metrics: as curves, and added up over its steps.

use anyhow::Result;
use indexmap::IndexMap;
use rubrium_actors::run_folder::{Reader, StepRecord};
use serde::Serialize;

use super::sample::Spaced;

/// The last parts of the keys that are worth adding up.
const ADDED_UP: [&str; 9] = [
    "episodes",
    "dropped",
    "cost",
    "step_seconds",
    "rollout_seconds",
    "seconds",
    "queue_seconds",
    "prompt_tokens",
    "output_tokens",
];

#[derive(Serialize)]
pub struct Curves {
    /// Training's and evaluation's, thinned apart so that no rare evaluation is lost.
    tables: [Table; 2],
    totals: IndexMap<String, f64>,
}

#[derive(Default, Serialize)]
struct Table {
    /// It has one logged step in this many.
    every: usize,
    step: Vec<u64>,
    tokens: Vec<f64>,
    seconds: Vec<f32>,
    /// In single precision, which halves the page.
    columns: IndexMap<String, Vec<Option<f32>>>,
}

pub fn read(run: Reader, points: usize) -> Result<Curves> {
    let mut steps = [Spaced::new(points), Spaced::new(points)];
    let mut totals = IndexMap::new();
    run.for_each_step(|step| {
        let mut parts = [IndexMap::new(), IndexMap::new()];
        for (key, value) in step.metrics {
            if key.rsplit('/').next().is_some_and(|last| ADDED_UP.contains(&last)) {
                *totals.entry(key.clone()).or_default() += value;
            }
            let is_held_out = key.starts_with("eval/");
            // Step 0 is only an evaluation.
            if is_held_out || step.number > 0 {
                parts[usize::from(is_held_out)].insert(key, value);
            }
        }
        for (steps, metrics) in steps.iter_mut().zip(parts).filter(|(_, metrics)| !metrics.is_empty()) {
            steps.push(StepRecord { metrics, ..step }, 1);
        }
    })?;
    Ok(Curves { tables: steps.map(table), totals })
}

fn table(steps: Spaced<StepRecord>) -> Table {
    let mut table = Table { every: steps.every, ..Table::default() };
    for step in steps.into_items() {
        for (key, value) in step.metrics.into_iter().filter(|(key, _)| key != "step") {
            let column = table.columns.entry(key).or_default();
            column.resize(table.step.len(), None);
            column.push(Some(value as f32));
        }
        table.step.push(step.number);
        table.tokens.push(step.tokens);
        table.seconds.push(step.seconds as f32);
    }
    table
}
