use std::cell::{Cell, OnceCell};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Declared, Failure, Firing, Index, Kind, OptionKind, Outputs, Ports, Role, Sample, Task, Value, broken,
    data::{Record, View},
    split_thinking,
};
use serde::Deserialize;
use serde_json::Value as Json;

use super::responses::{Key, Responses};

const FIELDS: [&str; 9] = [
    "response",
    "responses",
    "output",
    "completion",
    "prompt_response",
    "model_response",
    "model_output",
    "generation",
    "prediction",
];
const CONVERSATIONS: [&str; 2] = ["messages", "conversations"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stored {
    /// A file of responses. Without it, they are in the tasks' own rows.
    path: Option<String>,
    /// The path in a row to a response, or to a list of them.
    field: Option<String>,
    /// The path in a row to each response's count of tokens.
    tokens: Option<String>,
    key: Option<Key>,
    /// Sends the task's preferred answer, then its rejected one.
    preference: bool,
    /// Scores a task that has no response as if its answer were blank.
    blank_if_missing: bool,
    #[serde(skip)]
    responses: OnceCell<Responses>,
    /// Stands in for `field`, in every row.
    #[serde(skip)]
    chosen: OnceCell<&'static str>,
    /// Whether any task has found a row with the field. Until one has, a missing response may be a misspelt name.
    #[serde(skip)]
    has_found: Cell<bool>,
}

#[async_trait(?Send)]
impl Role for Stored {
    fn declared() -> Declared {
        &[("path", OptionKind::Path)]
    }

    fn ports(&self) -> Ports {
        Ports { lacks_tokens: self.tokens.is_none(), ..Ports::default() }.output("samples", Kind::Samples, Index::Own)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        broken([
            (
                !self.preference || (self.path.is_none() && self.field.is_none()),
                "`preference` takes no `path` or `field`",
            ),
            (self.key.is_none() || self.path.is_some(), "`key` needs a `path`"),
        ])
    }

    fn prepare(&self, _: &[&String]) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| self.responses.get().is_none()) else { return Ok(()) };
        let responses = Responses::read(path, self.key)?;
        // A row with no field of its own waits for the others to show it.
        responses.rows.iter().for_each(|row| self.choose_field(row.view(), &[]));
        for row in &responses.rows {
            self.field_of(row.view(), &[]).and_then(|field| row.view().answers(field)).context(row.place.clone())?;
        }
        _ = self.responses.set(responses);
        Ok(())
    }

    fn observe(&self, task: &Task) {
        if self.preference || self.has_found.get() {
            return;
        }
        let has_field = |row: View, references: &[String]| {
            self.choose_field(row, references);
            self.field_of(row, references).is_ok_and(|field| row.names(field) || row.has(field))
        };
        self.has_found.set(match self.responses.get() {
            Some(responses) => responses.of(task).is_ok_and(|rows| rows.iter().any(|row| has_field(row.view(), &[]))),
            None => has_field(task.view(), &task.references),
        });
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        self.samples(task).map(drop)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        Ok(vec![Value::Samples(self.samples(&firing.episode.task)?.into())])
    }
}

impl Stored {
    fn samples(&self, task: &Task) -> Result<Vec<Sample>> {
        if self.preference {
            let pair = task.preference.as_ref().context("has no `chosen` and `rejected`, or `winner`")?;
            return self.counted(pair, task.view());
        }
        let (Some(path), Some(responses)) = (&self.path, self.responses.get()) else {
            return self.samples_in(task.view(), &task.references);
        };
        let rows = responses.of(task)?;
        if rows.is_empty() {
            return self.blank(&format!("{path} has no response with this id or prompt"));
        }
        let samples = |row: &&Record| self.samples_in(row.view(), &[]).context(row.place.clone());
        Ok(rows.iter().map(samples).collect::<Result<Vec<_>>>()?.concat())
    }

    fn samples_in(&self, row: View, references: &[String]) -> Result<Vec<Sample>> {
        let field = self.field_of(row, references)?;
        let texts = row.answers(field)?;
        if texts.is_empty() {
            self.blank(&format!("has no response under `{field}`"))
        } else {
            self.counted(&texts, row)
        }
    }

    fn blank(&self, lack: &str) -> Result<Vec<Sample>> {
        ensure!(self.blank_if_missing, "{lack}; `blank_if_missing` would count it as blank");
        ensure!(self.has_found.get(), "{lack}, and nor has any other task");
        Ok(vec![sample("", 0)])
    }

    fn counted(&self, texts: &[String], row: View) -> Result<Vec<Sample>> {
        let Some(path) = &self.tokens else { return Ok(texts.iter().map(|text| sample(text, 0)).collect()) };
        let counts = match row.get(path)? {
            Some(Json::Array(counts)) => counts,
            one => one.into_iter().collect(),
        };
        let count = |count: &Json| {
            let count = count.as_f64().or_else(|| count.as_str()?.trim().parse().ok());
            count.filter(|count| *count >= 0.0 && count.fract() == 0.0).map(|count| count as usize)
        };
        let counts = counts.iter().map(count).collect::<Option<Vec<_>>>().filter(|all| all.len() == texts.len());
        let counts = counts.with_context(|| format!("`{path}` must have a count of tokens for each response"))?;
        Ok(texts.iter().zip(counts).map(|(text, count)| sample(text, count)).collect())
    }

    /// The fields of a row that could be its response.
    fn candidates(&self, row: View, references: &[String]) -> Vec<&'static str> {
        let is_reference = |field: &str| references.iter().any(|named| named.eq_ignore_ascii_case(field));
        let mut found: Vec<&'static str> =
            FIELDS.into_iter().filter(|field| row.names(field) && !is_reference(field)).collect();
        if found.is_empty() {
            let ends_in_answer = |field: &&str| {
                matches!(row.get(field), Ok(Some(Json::Array(_))))
                    && row.answers(field).is_ok_and(|all| !all.is_empty())
            };
            found.extend(CONVERSATIONS.into_iter().filter(ends_in_answer));
            // In a task's row, this is the reference.
            found.extend((self.path.is_some() && !row.has_rubric() && row.names("answer")).then_some("answer"));
        }
        found
    }

    /// The first row with a single candidate decides.
    fn choose_field(&self, row: View, references: &[String]) {
        if self.field.is_none()
            && self.chosen.get().is_none()
            && let [only] = self.candidates(row, references)[..]
        {
            eprintln!("the responses are read from `{only}`");
            _ = self.chosen.set(only);
        }
    }

    /// One field serves the whole file, so that a row which lacks it is never graded on some other text.
    fn field_of(&self, row: View, references: &[String]) -> Result<&str> {
        const ADVICE: &str = "name the response with the node's `field`, as in --set nodes.answers.field=NAME";
        if let Some(field) = &self.field {
            return Ok(field);
        }
        match (&self.candidates(row, references)[..], self.chosen.get().copied()) {
            ([], None) => bail!("has no response under `{}`; {ADVICE}", FIELDS[..4].join("`, `")),
            ([], Some(chosen)) => Ok(chosen),
            (&[only], None) => Ok(only),
            (&[only], Some(chosen)) => {
                ensure!(only == chosen, "has no `{chosen}`, as earlier rows do, but has `{only}`; {ADVICE}");
                Ok(chosen)
            }
            (several, _) => bail!("`{}` could each be the response; {ADVICE}", several.join("` and `")),
        }
    }
}

fn sample(answer: &str, length: usize) -> Sample {
    let (thinking, text) = split_thinking(answer, false);
    Sample { text: text.into(), thinking: thinking.into(), length, is_answer: true, ..Sample::default() }
}
