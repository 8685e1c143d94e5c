//! Applies what a step's episodes staged, in slot order. Every rank applies all of it, so each has every pool.

use anyhow::{Context, Result};
use indexmap::IndexMap;

use super::{
    outcome::{Change, Outcome},
    steps::Driver,
};
use crate::{
    run_folder::{EPISODES, data_file},
    types::{Lesson, Metrics},
};

impl Driver<'_> {
    pub(super) async fn commit(&mut self, outcomes: Vec<Outcome>, is_stale: bool) -> Result<Metrics> {
        let mut metrics = Metrics::default();
        // By model: the learner's name, and its lessons.
        let mut lessons: IndexMap<String, (String, Vec<Lesson>)> = IndexMap::new();
        for Outcome { task, mut record, metrics: tallied, changes, .. } in outcomes {
            metrics.absorb("", &tallied);
            let mut pool_changes = IndexMap::new();
            for (node, change) in changes {
                match change {
                    Change::Learn { model, lesson } => {
                        lessons.entry(model).or_insert((node, Vec::new())).1.push(lesson)
                    }
                    Change::Edit { store, edit } => {
                        let capacity = self.scenario.stores[&store].capacity.get();
                        let pool = self.state.stores.entry(store.clone()).or_default().entry(task.clone()).or_default();
                        let change = pool.apply(&edit, capacity);
                        let history = self.state.histories.entry(store).or_default().entry(task.clone()).or_default();
                        metrics.absorb(&format!("{node}/"), &history.note(&change, self.state.step));
                        pool_changes.insert(node, change);
                    }
                    Change::Write { file, row } => {
                        self.write(&data_file(&file), row.to_string())?;
                        metrics.total(format!("{node}/rows"), 1.0);
                    }
                }
            }
            if !pool_changes.is_empty() {
                record.pop();
                record += &format!(r#","pool_changes":{}}}"#, serde_json::to_string(&pool_changes)?);
            }
            self.write(EPISODES, record)?;
        }
        for (name, model) in &self.models {
            let (node, lessons) = lessons.swap_remove(name).unwrap_or_default();
            // A model that doesn't change is left to get on with any later steps.
            if !lessons.is_empty() || self.begun.is_empty() {
                let learned = model
                    .commit(lessons, is_stale)
                    .await
                    .with_context(|| format!("the update by node `{node}` failed"))?;
                metrics.absorb(&format!("{node}/"), &learned);
            }
        }
        Ok(metrics)
    }

    pub(super) fn write(&mut self, log: &str, line: String) -> Result<()> {
        self.logs.as_mut().map_or(Ok(()), |logs| logs.folder.append(log, line))
    }
}
