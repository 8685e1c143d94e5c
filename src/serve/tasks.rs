//! Tells which task a request is about.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use rubrium_actors::{Task, data::Dataset, scenario::Reward};
use serde_json::Value as Json;
use xxhash_rust::xxh3::xxh3_128;

/// By a hash of each task's id, and of its prompt. A prompt that several tasks have is `None`.
pub struct TaskIndex {
    data: Dataset,
    by_id: HashMap<u128, Option<usize>>,
    by_prompt: HashMap<u128, Option<usize>>,
}

impl TaskIndex {
    pub fn new(data: Dataset) -> Result<Self> {
        let (mut by_id, mut by_prompt) = (HashMap::new(), HashMap::new());
        for (number, task) in data.train.iter().chain(data.held_out.iter()).enumerate() {
            let task = task?;
            // A held-out file may number its rows as the other does.
            by_id.entry(hash(&task.id)).or_insert(Some(number));
            by_prompt.entry(hash(&task.question())).and_modify(|shared| *shared = None).or_insert(Some(number));
        }
        Ok(Self { data, by_id, by_prompt })
    }

    fn get(&self, number: usize) -> Result<Arc<Task>> {
        match number.checked_sub(self.data.train.len()) {
            Some(held_out) => self.data.held_out.get(held_out),
            None => self.data.train.get(number),
        }
    }

    pub fn with_id(&self, id: &Json) -> Result<Option<Arc<Task>>> {
        let id = id.as_str().map_or(id.to_string(), String::from);
        self.by_id.get(&hash(&id)).copied().flatten().map(|number| self.get(number)).transpose()
    }

    pub fn with_prompt(&self, question: &str) -> Result<Option<Arc<Task>>> {
        let Some(found) = self.by_prompt.get(&hash(question)) else { return Ok(None) };
        self.get(found.context("several tasks have this prompt, so give its id")?).map(Some)
    }

    /// `named` is an id, or a row. A row with no rubric stands for the file's task with its id or its prompt.
    pub fn find(&self, named: Json, reward: &Reward) -> Result<Arc<Task>> {
        if !named.is_object() {
            return self.with_id(&named)?.with_context(|| format!("no task in --data has the id {named}"));
        }
        let id = named["id"].clone();
        let own = reward.task(named);
        if !self.by_id.is_empty() && own.as_ref().ok().is_none_or(|task| task.rubric.is_empty()) {
            let found = match own {
                Err(_) if !id.is_null() => self.with_id(&id)?,
                Ok(task) if task.id != UNNUMBERED => {
                    let (question, by_id) = (task.question(), self.with_id(&task.id.into())?);
                    // A trained task and a held-out one may have the same id.
                    let is_other = by_id.as_ref().is_some_and(|found| hash(&found.question()) != hash(&question));
                    if is_other { self.with_prompt(&question)?.or(by_id) } else { by_id }
                }
                own => self.with_prompt(&own?.question())?,
            };
            return found.context("the task has no rubric, and no task in --data has its id or its prompt");
        }
        let mut task = own?;
        if task.id == UNNUMBERED {
            task.id = format!("prompt-{:016x}", hash(&task.question()) as u64);
        }
        ensure!(task.id.len() <= 1024, "a task's id can have at most 1,024 bytes");
        reward.check(&task)?;
        Ok(task.into())
    }
}

/// What [`Reward::task`] calls a row with no id.
const UNNUMBERED: &str = "row-0";

fn hash(text: &str) -> u128 {
    xxh3_128(text.trim().as_bytes())
}
