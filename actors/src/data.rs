//! Reads task files, and sets held-out tasks apart.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::{
    ChatMessage, Criterion, Faults, Registry, Task,
    scenario::{Resolved, Scenario},
};

#[derive(Debug, Default)]
pub struct Dataset {
    pub train: Tasks,
    pub held_out: Tasks,
}

/// Tasks that have been checked.
#[derive(Debug, Default)]
pub struct Tasks(Vec<Arc<Task>>);

impl Tasks {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, index: usize) -> Result<Arc<Task>> {
        Ok(self.0[index].clone())
    }

    pub fn iter(&self) -> impl Iterator<Item = Result<Arc<Task>>> {
        (0..self.len()).map(|index| self.get(index))
    }
}

/// Every row of a file, with its place.
pub fn read_rows(path: &str) -> Result<Vec<(String, Json)>> {
    let placed = |(place, row): (String, Result<Json>)| Ok((place.clone(), row.context(place)?));
    rows(path, &Registry::default().read(path)?).into_iter().map(placed).collect()
}

impl Dataset {
    /// Reads the files that a scenario names, and lets its roles object to each task that they will see.
    pub fn load(scenario: &Scenario, registry: &Registry) -> Result<Self, Faults> {
        let mut faults = Faults::default();
        scenario.prepare(&mut faults);
        if !faults.is_empty() {
            return Err(faults);
        }
        let mut read = |path: Option<&String>| path.map(|path| read_tasks(path, registry, &mut faults));
        let eval = scenario.eval.as_ref();
        let mut train = read(scenario.run.data.as_ref()).unwrap_or_default();
        let mut held_out = read(eval.and_then(|eval| eval.data.as_ref())).unwrap_or_default();
        if let Some(share) = eval.and_then(|eval| eval.split) {
            (train, held_out) = split(train, share);
            if train.is_empty() && !held_out.is_empty() {
                faults.add("eval.split", "leaves no task to train on");
            }
        }
        train.truncate(scenario.run.max_tasks.map_or(usize::MAX, usize::from));
        held_out.truncate(eval.and_then(|eval| eval.max_tasks).map_or(usize::MAX, usize::from));

        let trained: HashMap<_, _> = train.iter().map(|task| (&task.messages, &task.place)).collect();
        for task in &held_out {
            if let Some(place) = trained.get(&task.messages) {
                faults.add(&task.place, format!("this held-out task is also trained on, at {place}"));
            }
        }
        for (tasks, is_held_out) in [(&train, false), (&held_out, true)] {
            tasks.iter().for_each(|task| scenario.check_task(task, is_held_out, &mut faults));
        }
        if faults.is_empty() { Ok(Self { train: Tasks(train), held_out: Tasks(held_out) }) } else { Err(faults) }
    }

    /// Changes whenever the tasks or their order do.
    pub fn fingerprint(&self) -> String {
        let mut hasher = Xxh3::new();
        for task in self.train.0.iter().chain(&self.held_out.0) {
            hasher.update(format!("{}{}", task.id, task.fields).as_bytes());
        }
        format!("{:016x}", hasher.digest())
    }
}

/// Adds the faults in a scenario's task files that show even when the scenario itself is faulty.
pub fn check_files(resolved: &Resolved, registry: &Registry, faults: &mut Faults) {
    for path in ["run", "eval"].iter().filter_map(|table| resolved.table[table]["data"].as_str()) {
        read_tasks(path, registry, faults);
    }
}

/// Holds out a share of the prompts. The choice follows from their text alone, so every seed is scored on the
/// same tasks, and copies of a prompt stay on one side.
fn split(tasks: Vec<Arc<Task>>, share: f64) -> (Vec<Arc<Task>>, Vec<Arc<Task>>) {
    let hash = |task: &Arc<Task>| xxh3_64(task.question().as_bytes());
    let mut hashes: Vec<u64> = tasks.iter().map(hash).collect();
    hashes.sort_unstable();
    hashes.dedup();
    let count = ((hashes.len() as f64 * share).round() as usize).max(1);
    let held_out: HashSet<u64> = hashes.into_iter().take(count).collect();
    tasks.into_iter().partition(|task| !held_out.contains(&hash(task)))
}

fn read_tasks(path: &str, registry: &Registry, faults: &mut Faults) -> Vec<Arc<Task>> {
    let text = match registry.read(path) {
        Ok(text) => text,
        Err(error) => {
            faults.add(path, error.root_cause());
            return Vec::new();
        }
    };
    if text.trim().is_empty() {
        faults.add(path, "holds no tasks");
    }
    let mut places: HashMap<String, String> = HashMap::new();
    let mut tasks = Vec::new();
    for (row, (place, fields)) in rows(path, &text).into_iter().enumerate() {
        match fields.and_then(|fields| parse_task(fields, row + 1, &place)) {
            Ok(task) => match places.insert(task.id.clone(), place.clone()) {
                Some(first) => faults.add(place, format!("the id `{}` is already used at {first}", task.id)),
                None => tasks.push(Arc::new(task)),
            },
            Err(error) => faults.add(place, format!("{error:#}")),
        }
    }
    tasks
}

/// The rows of a JSON array or of JSON Lines, each with its place.
fn rows(path: &str, text: &str) -> Vec<(String, Result<Json>)> {
    if text.trim_start().starts_with('[') {
        return match serde_json::from_str::<Vec<Json>>(text) {
            Ok(rows) if rows.is_empty() => vec![(path.into(), Err(anyhow!("holds no tasks")))],
            Ok(rows) => rows.into_iter().zip(1..).map(|(row, n)| (format!("{path}, row {n}"), Ok(row))).collect(),
            Err(error) => vec![(path.into(), Err(error).context("not JSON"))],
        };
    }
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    lines.map(|(line, n)| (format!("{path}:{n}"), serde_json::from_str(line).context("not JSON"))).collect()
}

/// The first of `names` that the row has with a value.
fn field<'a>(row: &'a Json, names: &[&'a str]) -> Option<(&'a str, &'a Json)> {
    names.iter().find_map(|&name| row.get(name).filter(|value| !value.is_null()).map(|value| (name, value)))
}

fn parse_task(fields: Json, row: usize, place: &str) -> Result<Task> {
    ensure!(fields.is_object(), "a task must be a JSON object");
    let id = match field(&fields, &["id", "prompt_id", "key"]) {
        Some((_, Json::String(id))) => id.clone(),
        Some((_, id)) => id.to_string(),
        None => format!("row-{row}"),
    };
    let rubric = match field(&fields, &["rubric", "rubrics", "decomposed_questions"]) {
        Some((name, Json::Array(items))) => {
            let parse = |(n, item)| parse_criterion(item).with_context(|| format!("`{name}[{n}]`"));
            items.iter().enumerate().map(parse).collect::<Result<_>>()?
        }
        Some((name, _)) => bail!("`{name}` must be a list of criteria"),
        None => Vec::new(),
    };
    Ok(Task { id, place: place.into(), messages: parse_messages(&fields)?, rubric, fields, ..Task::default() })
}

fn parse_messages(row: &Json) -> Result<Vec<ChatMessage>> {
    let names = ["prompt", "messages", "question", "instruction"];
    let (name, value) = field(row, &names).with_context(|| format!("no prompt: give one of {}", names.join(", ")))?;
    let messages = match value {
        Json::String(text) => match row["input"].as_str().filter(|input| name == "instruction" && !input.is_empty()) {
            Some(input) => vec![ChatMessage::new("user", format!("{text}\n\n{input}"))],
            None => vec![ChatMessage::new("user", text)],
        },
        _ => {
            Vec::deserialize(value).with_context(|| format!("`{name}` must be text or a list of {{role, content}}"))?
        }
    };
    let last = messages.last().filter(|last| !last.content.trim().is_empty());
    let last = last.with_context(|| format!("`{name}` is empty"))?;
    ensure!(last.role != "assistant", "`{name}` ends with the assistant's turn, so there is nothing to answer");
    Ok(messages)
}

fn parse_criterion(item: &Json) -> Result<Criterion> {
    #[derive(Deserialize)]
    struct Written {
        #[serde(alias = "criterion")]
        text: Option<String>,
        #[serde(alias = "points")]
        weight: Option<f64>,
        tags: Option<Vec<String>>,
        check: Option<String>,
    }
    if let Some(text) = item.as_str() {
        ensure!(!text.trim().is_empty(), "is blank");
        return Ok(Criterion::new(text, 1.0));
    }
    let Written { text, weight, tags, check } = serde_path_to_error::deserialize(item)?;
    // No default: a weight under a misspelt name would turn a fault into a merit.
    let weight = weight.context("needs `weight` or `points`")?;
    let text = text
        .filter(|text| !text.trim().is_empty())
        .or(check.clone())
        .context("needs `text`, `criterion` or `check`")?;
    Ok(Criterion { text, weight, tags: tags.unwrap_or_default(), check })
}
