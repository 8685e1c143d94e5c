//! A file of responses, and which of them answer a task.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use rubrium_actors::{
    ChatMessage, Task,
    data::{Record, read_records},
};
use serde::Deserialize;
use serde_json::{Value as Json, json};

/// What alone joins a response to its task.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    Id,
    Prompt,
}

#[derive(Default)]
pub struct Responses {
    pub rows: Vec<Record>,
    key: Option<Key>,
    by_id: HashMap<String, Vec<usize>>,
    by_prompt: HashMap<String, Vec<usize>>,
}

impl Responses {
    pub fn read(path: &str, key: Option<Key>) -> Result<Self> {
        let rows = read_records(path)?;
        let mut responses = Self { rows: entries_of_map(&rows).unwrap_or(rows), key, ..Self::default() };
        for (n, row) in responses.rows.iter().enumerate() {
            let id = row.view().id().filter(|_| key != Some(Key::Prompt));
            let prompt = row.view().prompt().filter(|_| key != Some(Key::Id));
            ensure!(id.is_some() || prompt.is_some(), "{}: has no `id` or `prompt` to find its task by", row.place);
            id.into_iter().for_each(|id| responses.by_id.entry(id_key(&id).into()).or_default().push(n));
            prompt.into_iter().for_each(|turns| responses.by_prompt.entry(prompt_key(&turns)).or_default().push(n));
        }
        Ok(responses)
    }

    /// The rows with the task's id, or else those with its prompt.
    pub fn of(&self, task: &Task) -> Result<Vec<&Record>> {
        let rows = |found: Option<&Vec<usize>>| found.into_iter().flatten().map(|&n| &self.rows[n]).collect::<Vec<_>>();
        let (mut by_id, mut by_prompt) =
            (rows(self.by_id.get(id_key(&task.id))), rows(self.by_prompt.get(&prompt_key(&task.messages))));
        for row in by_id.iter().filter(|_| self.key.is_none()) {
            ensure!(
                row.view().prompt().is_none_or(|turns| asks(task, &turns)),
                "the response at {} has this task's id but another prompt; the node's `key`, \"id\" or \"prompt\", can \
                 say which to trust",
                row.place
            );
        }
        by_prompt.retain(|row| by_id.is_empty() || row.view().id().is_none());
        by_id.append(&mut by_prompt);
        Ok(by_id)
    }
}

/// The rows of a file that is one object, from each task's id to its response or to an object that has it.
fn entries_of_map(rows: &[Record]) -> Option<Vec<Record>> {
    let [only] = rows else { return None };
    let map = only.fields.as_object().filter(|_| only.view().id().is_none() && only.view().prompt().is_none())?;
    let entry = |(id, value): (&String, &Json)| {
        let mut fields = if value.is_object() { value.clone() } else { json!({ "response": value }) };
        fields["id"] = id.as_str().into();
        Record { place: format!("{}, under {id:?}", only.place), fields, columns: Default::default() }
    };
    only.columns.is_empty().then(|| map.iter().map(entry).collect())
}

/// Whether a response's prompt is the task's, which may have gained a system message or an input.
fn asks(task: &Task, turns: &[ChatMessage]) -> bool {
    let last = |turns: &[ChatMessage]| prompt_key(&turns[turns.len().saturating_sub(1)..]);
    prompt_key(turns) == prompt_key(&task.messages)
        || last(turns) == last(&task.messages)
        || task.view().prompt().is_some_and(|own| prompt_key(&own) == prompt_key(turns))
}

/// A column of whole numbers turns to `1.0` once it has a gap.
fn id_key(id: &str) -> &str {
    id.trim().strip_suffix(".0").filter(|whole| whole.parse::<i64>().is_ok()).unwrap_or(id.trim())
}

/// The same for a prompt as text or as messages, whatever line ends it was saved with.
fn prompt_key(turns: &[ChatMessage]) -> String {
    turns.iter().map(|turn| turn.text().trim().replace("\r\n", "\n")).collect::<Vec<_>>().join("\n")
}
