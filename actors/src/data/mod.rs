//! Reads task files, and sets held-out tasks apart.

mod container;
mod fingerprint;
mod hub;
mod parallel;
mod shape;
mod splits;
mod spool;
mod tasks;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value as Json;

use self::{container::Files, shape::Shape};
pub use self::{
    fingerprint::Fingerprint,
    shape::{Fields, Pitfalls, View},
    tasks::Tasks,
};
use crate::{
    Faults, Registry, Task,
    scenario::{Resolved, Scenario},
};

/// Starts the address of a dataset on the Hugging Face Hub.
pub(crate) const HUB: &str = "hf://";

/// A search for faults stops at this many, so that a huge file of the wrong shape is refused quickly.
const MOST_FAULTS: usize = 1000;

#[derive(Debug, Default)]
pub struct Dataset {
    pub train: Tasks,
    pub held_out: Tasks,
}

/// A row that need not be a task.
pub struct Record {
    pub place: String,
    pub fields: Json,
    pub columns: Arc<[String]>,
}

impl Record {
    pub fn view(&self) -> View<'_> {
        View { fields: &self.fields, columns: &self.columns }
    }
}

pub fn read_records(path: &str) -> Result<Vec<Record>> {
    let registry = Registry::default();
    let files = Files::find(path).context(path.to_owned())?;
    let record = |row: Result<container::Row>| {
        let row = row?;
        let place = files.place(row.spot);
        Ok(Record { fields: row.parse().context(place.clone())?, place, columns: files.columns(row.spot) })
    };
    files.rows(&registry).map(record).collect()
}

/// Every row of a file, with its place.
pub fn read_rows(path: &str) -> Result<Vec<(String, Json)>> {
    Ok(read_records(path)?.into_iter().map(|record| (record.place, record.fields)).collect())
}

impl Dataset {
    /// Reads the files that a scenario names, and lets its roles object to each task that they will see.
    pub fn load(scenario: &Scenario, registry: &Registry) -> Result<Self, Faults> {
        let mut faults = Faults::default();
        scenario.prepare(&mut faults);
        if !faults.is_empty() {
            return Err(faults);
        }
        match Self::read(scenario, registry, &mut faults) {
            Ok(data) if faults.is_empty() => return Ok(data),
            Ok(_) => {}
            Err(error) => faults.add("the tasks", format!("{error:#}")),
        }
        Err(faults)
    }

    fn read(scenario: &Scenario, registry: &Registry, faults: &mut Faults) -> Result<Self> {
        let (run, eval) = (&scenario.run, scenario.eval.as_deref());
        let share = eval.and_then(|eval| eval.split);
        let most_trained = run.max_tasks.map_or(usize::MAX, usize::from);
        let most_held_out = eval.and_then(|eval| eval.max_tasks).map_or(usize::MAX, usize::from);

        // Roles see each task as it is read, to spare a second reading. An objection counts only if the task is kept.
        let mut read = |path: Option<&String>, fields: &Fields, held_out: bool, most: usize| {
            let is_doubtful = |index: usize, task: &Task| {
                let mut objections = Faults::default();
                if index < most {
                    scenario.check_task(task, held_out, &mut objections);
                }
                index >= most || !objections.is_empty()
            };
            let shape = Shape { fields: fields.clone(), pitfalls: run.pitfalls };
            path.map_or_else(|| Ok(Tasks::default()), |path| Tasks::read(path, shape, registry, is_doubtful, faults))
        };
        let mut train = read(run.data.as_ref(), &run.fields, false, most_trained)?;
        let fields = eval.and_then(|eval| eval.fields.as_ref()).unwrap_or(&run.fields);
        let mut held_out = read(eval.and_then(|eval| eval.data.as_ref()), fields, true, most_held_out)?;
        if let Some(share) = share {
            held_out = train.split_off(share);
            if train.is_empty() && !held_out.is_empty() {
                faults.add("eval.split", "leaves no task to train on");
            }
        }
        train.truncate(most_trained);
        held_out.truncate(most_held_out);

        let data = Self { train, held_out };
        data.find_leaks(faults)?;
        for (tasks, is_held_out) in [(&data.train, false), (&data.held_out, true)] {
            for task in tasks.doubtful() {
                scenario.check_task(&*task?, is_held_out, faults);
                if has_too_many(faults) {
                    break;
                }
            }
        }
        Ok(data)
    }

    fn find_leaks(&self, faults: &mut Faults) -> Result<()> {
        if self.train.is_empty() || self.held_out.is_empty() {
            return Ok(());
        }
        let mut held_out: HashMap<u64, usize> = self.held_out.prompts().zip(0..).collect();
        for (trained, prompt) in self.train.prompts().enumerate() {
            if let Some(held) = held_out.remove(&prompt) {
                let problem = format!("this held-out task is also trained on, at {}", self.train.get(trained)?.place);
                faults.add(&self.held_out.get(held)?.place, problem);
                if has_too_many(faults) {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Whether to stop looking. If so, the first line of the report says that it was cut short.
fn has_too_many(faults: &mut Faults) -> bool {
    const NOTE: &str = "there are too many faults to look for more";
    let is_full = faults.0.len() >= MOST_FAULTS;
    if is_full && faults.0[0] != NOTE {
        faults.0.insert(0, NOTE.into());
    }
    is_full
}

/// Adds the faults in a scenario's task files that show even when the scenario itself is faulty.
pub fn check_files(resolved: &Resolved, registry: &Registry, faults: &mut Faults) {
    let run = &resolved.table["run"];
    for table in [run, &resolved.table["eval"]] {
        let fields = Option::deserialize(table.get("fields").unwrap_or(&run["fields"]));
        let (Some(path), Ok(fields), Ok(pitfalls)) =
            (table["data"].as_str(), fields, Option::deserialize(&run["pitfalls"]))
        else {
            continue;
        };
        let shape = Shape { fields: fields.unwrap_or_default(), pitfalls };
        if let Err(error) = Tasks::read(path, shape, registry, |_, _| false, faults) {
            faults.add(path, format!("{error:#}"));
        }
    }
}
