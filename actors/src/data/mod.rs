//! Reads task files: the containers that hold rows, and the shapes that make tasks of them.

mod builtins;
mod container;
mod fingerprint;
mod hub;
mod offline;
mod parallel;
mod shape;
mod splits;
mod spool;
mod tasks;

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Value as Json;

use self::container::Files;
pub(crate) use self::{
    builtins::{BUILTIN, Builtins},
    shape::Shape,
};
pub use self::{
    fingerprint::Fingerprint,
    offline::hub_is_offline,
    shape::{Fields, Pitfalls, View},
    tasks::Tasks,
};
use crate::types::ValidationErrors;

/// Starts the address of a dataset on the Hugging Face Hub.
pub(crate) const HUB: &str = "hf://";

/// A search for errors stops at this many, so that a huge file of the wrong shape is refused quickly.
const MOST_ERRORS: usize = 1000;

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
    let files = Files::find(path).context(path.to_owned())?;
    let record = |row: Result<container::Row>| {
        let row = row?;
        let place = files.place(row.spot);
        Ok(Record { fields: row.parse().context(place.clone())?, place, columns: files.columns(row.spot) })
    };
    files.rows(Builtins::default()).map(record).collect()
}

/// Every row of a file, with its place.
pub fn read_rows(path: &str) -> Result<Vec<(String, Json)>> {
    Ok(read_records(path)?.into_iter().map(|record| (record.place, record.fields)).collect())
}

/// Whether to stop looking. If so, the first line of the report says that it was cut short.
pub(crate) fn has_too_many(errors: &mut ValidationErrors) -> bool {
    const NOTE: &str = "there are too many errors to look for more";
    let is_full = errors.messages.len() >= MOST_ERRORS;
    if is_full && errors.messages[0] != NOTE {
        errors.messages.insert(0, NOTE.into());
    }
    is_full
}
