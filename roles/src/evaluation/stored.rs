use std::{cell::OnceCell, collections::HashMap};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Failure, Firing, Index, Kind, Outputs, Ports, Role, Sample, Task, Value, data::read_rows, split_thinking,
};
use serde::Deserialize;
use serde_json::Value as Json;

const ID_FIELDS: [&str; 4] = ["id", "prompt_id", "key", "index"];
const PROMPT_FIELDS: [&str; 4] = ["prompt", "question", "query", "instruction"];
const RESPONSE_FIELDS: [&str; 5] = ["response", "responses", "output", "completion", "answer"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stored {
    /// A file of responses. Without it, they are in the tasks' own rows.
    path: Option<String>,
    /// The field that holds a response, or a list of them.
    field: Option<String>,
    /// Sends the task's preferred answer, then its rejected one.
    preference: bool,
    /// Scores a task that the file doesn't answer as if its answer were blank.
    blank_if_missing: bool,
    #[serde(skip)]
    responses: OnceCell<Responses>,
}

#[derive(Default)]
struct Responses {
    texts: Vec<Vec<String>>,
    by_id: HashMap<String, Vec<usize>>,
    by_prompt: HashMap<String, Vec<usize>>,
}

#[async_trait(?Send)]
impl Role for Stored {
    fn ports(&self) -> Ports {
        Ports::default().output("samples", Kind::Samples, Index::Own)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let is_mixed = self.preference && (self.path.is_some() || self.field.is_some());
        is_mixed.then(|| "`preference` takes no `path` or `field`".into()).into_iter().collect()
    }

    fn prepare(&self) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| self.responses.get().is_none()) else { return Ok(()) };
        let mut responses = Responses::default();
        for (n, (place, row)) in read_rows(path)?.into_iter().enumerate() {
            responses.texts.push(self.texts(&row).context(place.clone())?);
            let id = first(&row, &ID_FIELDS).map(|id| id.as_str().map_or(id.to_string(), str::to_owned));
            let prompt = first(&row, &PROMPT_FIELDS).map(prompt_key);
            ensure!(id.is_some() || prompt.is_some(), "{place}: has no `id` or `prompt` to find its task by");
            id.into_iter().for_each(|id| responses.by_id.entry(id).or_default().push(n));
            prompt.into_iter().for_each(|prompt| responses.by_prompt.entry(prompt).or_default().push(n));
        }
        _ = self.responses.set(responses);
        Ok(())
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        self.answers(task).map(drop)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let sample = |answer: &String| {
            let (thinking, text) = split_thinking(answer, false);
            Sample { text: text.into(), thinking: thinking.into(), is_answer: true, ..Sample::default() }
        };
        Ok(vec![Value::Samples(self.answers(&firing.episode.task)?.iter().map(sample).collect())])
    }
}

impl Stored {
    fn answers(&self, task: &Task) -> Result<Vec<String>> {
        if self.preference {
            return Ok(task.preference.clone().context("has no `chosen` and `rejected`, or `winner`")?.into());
        }
        let (Some(path), Some(responses)) = (&self.path, self.responses.get()) else {
            let completion = task.completion.clone().filter(|_| self.field.is_none());
            return self.texts(&task.fields).or_else(|error| completion.map(|text| vec![text]).ok_or(error));
        };
        let by_prompt = || responses.by_prompt.get(&prompt_key(&serde_json::json!(task.messages)));
        match responses.by_id.get(&task.id).or_else(by_prompt) {
            Some(rows) => Ok(rows.iter().flat_map(|&row| responses.texts[row].clone()).collect()),
            None if self.blank_if_missing => Ok(vec![String::new()]),
            None => bail!("{path} has no response with this id or prompt; `blank_if_missing` would count it as blank"),
        }
    }

    fn texts(&self, row: &Json) -> Result<Vec<String>> {
        let names = self.field.as_deref().map_or(RESPONSE_FIELDS.to_vec(), |field| vec![field]);
        let missing = || format!("has no response under `{}`", names.join("`, `"));
        let texts = match first(row, &names).with_context(missing)? {
            Json::Array(turns) if turns.iter().all(Json::is_object) => {
                turns.last().and_then(|turn| turn["content"].as_str()).map(|text| vec![text.into()])
            }
            Json::Array(texts) => texts.iter().map(|text| text.as_str().map(str::to_owned)).collect(),
            Json::String(text) => Some(vec![text.clone()]),
            Json::Number(number) => Some(vec![number.to_string()]),
            _ => None,
        };
        texts.context("a response must be text, a list of texts or a list of messages")
    }
}

fn first<'a>(row: &'a Json, names: &[&str]) -> Option<&'a Json> {
    names.iter().map(|name| &row[name]).find(|value| !value.is_null())
}

/// The same for a prompt as text or as messages, whatever line ends it was saved with.
fn prompt_key(prompt: &Json) -> String {
    match prompt {
        Json::Array(turns) => turns.iter().map(|turn| prompt_key(&turn["content"])).collect::<Vec<_>>().join("\n"),
        text => text.as_str().unwrap_or_default().trim().replace("\r\n", "\n"),
    }
}
