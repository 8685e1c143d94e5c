//! Reads the tasks that a scenario names, and sets held-out ones apart.

use std::collections::HashMap;

use anyhow::Result;
use serde::Deserialize;

use super::{Registry, Resolved, Scenario};
use crate::{
    data::{Dataset, Fields, Shape, Tasks, has_too_many},
    types::{Task, ValidationErrors},
};

impl Dataset {
    /// Reads the files that a scenario names, and lets its roles object to each task that they will see.
    pub fn load(scenario: &Scenario, registry: &Registry) -> Result<Self, ValidationErrors> {
        let mut errors = ValidationErrors::default();
        scenario.prepare(&mut errors);
        if !errors.is_empty() {
            return Err(errors);
        }
        match Self::read(scenario, registry, &mut errors) {
            Ok(data) if errors.is_empty() => return Ok(data),
            Ok(_) => {}
            Err(error) => errors.add("the tasks", format!("{error:#}")),
        }
        Err(errors)
    }

    fn read(scenario: &Scenario, registry: &Registry, errors: &mut ValidationErrors) -> Result<Self> {
        let (run, eval) = (&scenario.run, scenario.eval.as_deref());
        let share = eval.and_then(|eval| eval.split);
        let most_trained = run.max_tasks.map_or(usize::MAX, usize::from);
        let most_held_out = eval.and_then(|eval| eval.max_tasks).map_or(usize::MAX, usize::from);

        // Roles see each task as it is read, to spare a second reading. An objection counts only if the task is kept.
        let mut read = |path: Option<&String>, fields: &Fields, held_out: bool, most: usize| {
            let is_doubtful = |index: usize, task: &Task| {
                let mut objections = ValidationErrors::default();
                if index < most {
                    scenario.observe(task, held_out);
                    scenario.check_task(task, held_out, &mut objections);
                }
                index >= most || !objections.is_empty()
            };
            let shape = Shape { fields: fields.clone(), pitfalls: run.pitfalls };
            path.map_or_else(
                || Ok(Tasks::default()),
                |path| Tasks::read(path, shape, registry.builtins, is_doubtful, errors),
            )
        };
        let mut train = read(run.data.as_ref(), &run.fields, false, most_trained)?;
        let fields = eval.and_then(|eval| eval.fields.as_ref()).unwrap_or(&run.fields);
        let mut held_out = read(eval.and_then(|eval| eval.data.as_ref()), fields, true, most_held_out)?;
        if let Some(share) = share {
            held_out = train.split_off(share);
            if train.is_empty() && !held_out.is_empty() {
                errors.add("eval.split", "leaves no task to train on");
            }
        }
        train.truncate(most_trained);
        held_out.truncate(most_held_out);

        let data = Self { train, held_out };
        data.find_leaks(errors)?;
        for (tasks, is_held_out) in [(&data.train, false), (&data.held_out, true)] {
            for task in tasks.doubtful() {
                let task = task?;
                scenario.observe(&task, is_held_out);
                scenario.check_task(&task, is_held_out, errors);
                if has_too_many(errors) {
                    break;
                }
            }
        }
        Ok(data)
    }

    fn find_leaks(&self, errors: &mut ValidationErrors) -> Result<()> {
        if self.train.is_empty() || self.held_out.is_empty() {
            return Ok(());
        }
        let mut held_out: HashMap<u64, usize> = self.held_out.prompts().zip(0..).collect();
        for (trained, prompt) in self.train.prompts().enumerate() {
            if let Some(held) = held_out.remove(&prompt) {
                let problem = format!("this held-out task is also trained on, at {}", self.train.get(trained)?.place);
                errors.add(&self.held_out.get(held)?.place, problem);
                if has_too_many(errors) {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Adds the errors in a scenario's task files that show even when the scenario itself has errors.
pub fn check_files(resolved: &Resolved, registry: &Registry, errors: &mut ValidationErrors) {
    let run = &resolved.table["run"];
    for table in [run, &resolved.table["eval"]] {
        let fields = Option::deserialize(table.get("fields").unwrap_or(&run["fields"]));
        let (Some(path), Ok(fields), Ok(pitfalls)) =
            (table["data"].as_str(), fields, Option::deserialize(&run["pitfalls"]))
        else {
            continue;
        };
        let shape = Shape { fields: fields.unwrap_or_default(), pitfalls };
        if let Err(error) = Tasks::read(path, shape, registry.builtins, |_, _| false, errors) {
            errors.add(path, format!("{error:#}"));
        }
    }
}
