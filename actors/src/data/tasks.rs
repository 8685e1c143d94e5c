//! The checked tasks of one file. Memory holds a few numbers for each, and a `Task` is parsed when it is asked for.

use std::{
    collections::{HashMap, HashSet},
    ops::ControlFlow,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use serde_json::Value as Json;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    container::{Files, Row},
    has_too_many, parallel,
    shape::Shape,
    spool::Spool,
};
use crate::{
    data::Builtins,
    types::{Task, ValidationErrors},
};

/// Tasks that have been checked.
#[derive(Debug, Default)]
pub struct Tasks {
    source: Arc<TaskFile>,
    entries: Vec<Entry>,
}

#[derive(Debug, Default)]
struct TaskFile {
    files: Files,
    shape: Shape,
    spool: Spool,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// Where the spool has its row.
    offset: u64,
    /// A hash of its prompt.
    prompt: u64,
    /// A hash of its id and its row.
    digest: u32,
    /// Whether roles have yet to accept it.
    is_doubtful: bool,
}

impl TaskFile {
    fn parse(&self, row: &Row) -> Result<Task> {
        let task = row.parse().and_then(|json| self.shape.task(json, row.spot.number, self.files.columns(row.spot)));
        let place = self.files.place(row.spot);
        match task {
            Ok(task) => Ok(Task { place, ..task }),
            Err(error) => Err(error.context(place)),
        }
    }
}

impl Tasks {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, index: usize) -> Result<Arc<Task>> {
        let entry = self.entries.get(index).context("there is no such task")?;
        self.source.parse(&self.source.spool.get(entry.offset)?).map(Arc::new)
    }

    pub fn iter(&self) -> impl Iterator<Item = Result<Arc<Task>>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Keeps the good rows, and adds an error for each bad one. It fails only if the spool does.
    pub(crate) fn read(
        address: &str,
        shape: Shape,
        builtins: Builtins,
        is_doubtful: impl Fn(usize, &Task) -> bool,
        errors: &mut ValidationErrors,
    ) -> Result<Self> {
        let files = Files::find(address).map_err(|error| errors.add(address, format!("{error:#}")));
        let Ok(files) = files else { return Ok(Self::default()) };
        let source = Arc::new(TaskFile { files, shape, spool: Spool::default() });
        let (mut entries, mut ids, faults_before) = (Vec::new(), Vec::new(), errors.messages.len());
        let mut unseen = source.shape.fields.paths();

        let parse = |row: &Result<Row>| {
            let task = source.parse(row.as_ref().map_err(|error| anyhow!("{error:#}"))?)?;
            let (id, prompt) = (xxh3_64(task.id.as_bytes()), xxh3_64(task.question().as_bytes()));
            anyhow::Ok((id, prompt, digest(&task.fields, id) as u32, task))
        };
        let size = |row: &Result<Row>| row.as_ref().map_or(0, |row| row.json.len());
        let stopped = parallel::map_in_order(source.files.rows(builtins), size, parse, |row, parsed| {
            match (row, parsed) {
                (Ok(row), Ok((id, prompt, digest, task))) => {
                    let offset = match source.spool.push(row) {
                        Ok(offset) => offset,
                        Err(error) => return ControlFlow::Break(Err(error)),
                    };
                    let is_doubtful = is_doubtful(entries.len(), task);
                    entries.push(Entry { offset, prompt: *prompt, digest: *digest, is_doubtful });
                    ids.push(*id);
                    unseen.retain(|(_, path)| !Shape::has(&task.fields, path));
                }
                (Err(error), _) | (_, Err(error)) => errors.messages.push(format!("{error:#}")),
            }
            if has_too_many(errors) { ControlFlow::Break(Ok(())) } else { ControlFlow::Continue(()) }
        });
        stopped.break_value().transpose()?;

        if errors.messages.len() == faults_before && entries.is_empty() {
            errors.add(address, "holds no tasks");
        } else if errors.messages.len() == faults_before {
            for (key, path) in unseen {
                errors.add(address, format!("no row has `{path}`, which `fields.{key}` names"));
            }
        }
        let tasks = Self { source: source.clone(), entries };
        tasks.find_shared_ids(ids, errors)?;
        Ok(tasks)
    }

    /// Pools are kept by id, so two tasks can't have one.
    fn find_shared_ids(&self, mut hashes: Vec<u64>, errors: &mut ValidationErrors) -> Result<()> {
        let in_order = hashes.clone();
        hashes.sort_unstable();
        let shared: HashSet<u64> = hashes.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
        let mut places = HashMap::new();
        for index in (0..self.len()).filter(|&index| shared.contains(&in_order[index])) {
            let task = self.get(index)?;
            let first = places.entry(task.id.clone()).or_insert_with(|| (index, task.place.clone()));
            if first.0 != index {
                let advice = "to number the rows instead, set `run.fields.id = \"\"`";
                errors.add(&task.place, format!("the id `{}` is already used at {}; {advice}", task.id, first.1));
            }
            if has_too_many(errors) {
                break;
            }
        }
        Ok(())
    }

    /// Takes out a share of the prompts. The choice follows from their text alone, so every seed is scored on the
    /// same tasks, and copies of a prompt stay on one side.
    pub(crate) fn split_off(&mut self, share: f64) -> Self {
        let mut hashes: Vec<u64> = self.prompts().collect();
        hashes.sort_unstable();
        hashes.dedup();
        let count = ((hashes.len() as f64 * share).round() as usize).max(1);
        let last = hashes.into_iter().nth(count - 1);
        let taken = self.entries.extract_if(.., |entry| Some(entry.prompt) <= last);
        Self { source: self.source.clone(), entries: taken.map(|entry| Entry { is_doubtful: true, ..entry }).collect() }
    }

    pub fn truncate(&mut self, most: usize) {
        self.entries.truncate(most);
    }

    pub(crate) fn doubtful(&self) -> impl Iterator<Item = Result<Arc<Task>>> {
        (0..self.len()).filter(|&index| self.entries[index].is_doubtful).map(|index| self.get(index))
    }

    /// A hash of each task's prompt.
    pub(crate) fn prompts(&self) -> impl Iterator<Item = u64> {
        self.entries.iter().map(|entry| entry.prompt)
    }

    /// A hash of each task's id and row.
    pub(crate) fn digests(&self) -> Vec<u32> {
        self.entries.iter().map(|entry| entry.digest).collect()
    }
}

/// A hash that doesn't depend on how the JSON was spaced or escaped.
fn digest(json: &Json, seed: u64) -> u64 {
    let hash = xxh3_64_with_seed;
    match json {
        Json::String(text) => hash(text.as_bytes(), seed),
        Json::Array(items) => hash(b"]", items.iter().fold(!seed, |seed, item| digest(item, seed))),
        Json::Object(fields) => {
            hash(b"}", fields.iter().fold(!seed, |seed, (key, value)| digest(value, hash(key.as_bytes(), seed))))
        }
        scalar => hash(scalar.to_string().as_bytes(), !seed),
    }
}
