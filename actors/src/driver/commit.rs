//! Applies what a step's episodes staged, in slot order. Every rank applies all of it, so each has every pool.

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::Serialize;

use super::{
    outcome::{Change, Outcome},
    steps::Driver,
};
use crate::{
    run_folder::{EPISODES, data_file},
    scenario::Store,
    types::{Metrics, TrainingBatch},
};

impl Driver<'_> {
    pub(super) async fn commit(&mut self, outcomes: Vec<Outcome>, is_stale: bool) -> Result<Metrics> {
        let mut metrics = Metrics::default();
        // By model: the learner's name, and its training batches.
        let mut batches: IndexMap<String, (String, Vec<TrainingBatch>)> = IndexMap::new();
        for Outcome { mut record, metrics: tallied, changes } in outcomes {
            metrics.absorb("", &tallied);
            for (node, change) in changes {
                match change {
                    Change::Learn { model, batch } => batches.entry(model).or_insert((node, Vec::new())).1.push(batch),
                    Change::Edit { store, key, edit, nested } => {
                        let Store { capacity, similarity, .. } = self.scenario.stores[&store];
                        let pool = self.state.stores.entry(store.clone()).or_default().entry(key.clone()).or_default();
                        let change = pool.apply(&edit, capacity.get(), similarity);
                        let history = self.state.histories.entry(store).or_default().entry(key).or_default();
                        metrics.absorb(&format!("{node}/"), &history.note(&change, self.state.step));
                        let record = if let Some(n) = nested { &mut record.nested[n] } else { &mut record };
                        record.pool_changes.insert(node, change);
                    }
                    Change::Bank { store, key, task } => {
                        let Store { capacity, similarity, .. } = self.scenario.stores[&store];
                        let bank = self.state.banks.entry(store).or_default().entry(key).or_default();
                        let is_new = bank.add(task, capacity.get(), similarity);
                        metrics.total(format!("{node}/added"), is_new.into());
                        metrics.total(format!("{node}/duplicates"), (!is_new).into());
                    }
                    Change::Write { file, row } => {
                        self.write(&data_file(&file), &row)?;
                        metrics.total(format!("{node}/rows"), 1.0);
                    }
                }
            }
            self.write(EPISODES, &record)?;
        }
        for (name, model) in &self.models {
            let (node, batches) = batches.swap_remove(name).unwrap_or_default();
            // A model that doesn't change is left to get on with any later steps.
            if !batches.is_empty() || self.begun.is_empty() {
                let learned = model
                    .commit(batches, is_stale)
                    .await
                    .with_context(|| format!("the update by node `{node}` failed"))?;
                metrics.absorb(&format!("{node}/"), &learned);
                if let Some(cost) = learned.get("cost") {
                    metrics.total("cost", cost);
                    self.ranks.budget.meter.lock().cost += cost;
                    self.logs.iter().try_for_each(|logs| logs.folder.record_cost(self.ranks.spent()))?;
                }
            }
        }
        Ok(metrics)
    }

    pub(super) fn write(&mut self, log: &str, line: &impl Serialize) -> Result<()> {
        self.logs.as_mut().map_or(Ok(()), |logs| logs.folder.append(log, line))
    }
}
