//! Makes a task of a row, by the names that public datasets use or those that the scenario gives.

mod conversation;
mod field;
mod line;
mod rubric;
mod turn;
mod view;

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use self::field::{as_text, at, find, find_as_spelt, labels};
pub use self::view::View;
use crate::types::Task;

const IDS: &[&str] = &["id", "prompt_id", "key", "index"];
/// Marks a row of HealthBench's meta-evaluation, which is one criterion of many lines, and shares its ids with others.
const RATERS: &str = "binary_labels";
const GROUND_TRUTHS: &[&str] = &["ground_truth", "reward_model.ground_truth", "answer"];
/// Fields whose values are tags as they stand.
const TAG_LISTS: &[&str] = &["tags", "example_tags"];
/// Fields that give the tag `name:value`.
const TAGS: &[&str] = &[
    "subset",
    "category",
    "data_source",
    "source",
    "question_source",
    "domain",
    "general_domain",
    "domain1",
    "domain2",
];

/// Where a row has each part of a task, as dotted paths. An empty path says that it has none.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fields {
    id: Option<String>,
    system: Option<String>,
    prompt: Option<String>,
    /// Follows the prompt, after a blank line.
    input: Option<String>,
    rubric: Option<String>,
    /// These three are within a criterion. If criteria are plain text, the last two are lists beside the rubric.
    criterion: Option<String>,
    weight: Option<String>,
    criterion_tags: Option<String>,
    tags: Option<Vec<String>>,
    completion: Option<String>,
    ground_truth: Option<String>,
    chosen: Option<String>,
    rejected: Option<String>,
}

impl Fields {
    /// The keys that name a path in the row, each with its path.
    pub(super) fn paths(&self) -> Vec<(&str, &str)> {
        let single = [
            ("id", &self.id),
            ("system", &self.system),
            ("input", &self.input),
            ("rubric", &self.rubric),
            ("completion", &self.completion),
            ("ground_truth", &self.ground_truth),
            ("chosen", &self.chosen),
            ("rejected", &self.rejected),
        ];
        let single = single.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?)));
        let tags = self.tags.iter().flatten().map(|path| ("tags", path.as_str()));
        single.chain(tags).filter(|(_, path)| !path.is_empty()).collect()
    }
}

/// What a criterion that starts "Pitfall Criteria:" describes. Its stored weight is negative either way.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pitfalls {
    /// The mistake, so meeting it costs.
    Faults,
    /// Avoiding the mistake, so meeting it pays.
    Merits,
}

#[derive(Debug, Default)]
pub(crate) struct Shape {
    pub fields: Fields,
    pub pitfalls: Option<Pitfalls>,
}

impl Shape {
    /// A row that has `columns` is a spreadsheet's, in which even a conversation is held as text.
    pub fn task(&self, row: Json, number: usize, columns: Arc<[String]>) -> Result<Task> {
        ensure!(row.is_object(), "a task must be a JSON object");
        let text =
            |mapped, usual| find(&row, mapped, usual).map(|found| as_text(&found)).filter(|text| !text.is_empty());
        // Beside `prompt`, `ID` has always been some other field, and runs keep their pools by the row's number.
        let is_as_spelt = self.fields.prompt.is_some() || find_as_spelt(&row, conversation::PROMPTS).is_some();
        let is_numbered = (is_as_spelt && find_as_spelt(&row, IDS).is_none()) || Self::has(&row, RATERS);
        let ids = if is_numbered { &[] } else { IDS };
        Ok(Task {
            id: text(&self.fields.id, ids).unwrap_or_else(|| format!("row-{number}")),
            ground_truth: text(&self.fields.ground_truth, GROUND_TRUTHS),
            rubric: self.rubric(&row)?,
            tags: self.tags(&row),
            references: self.fields.completion.iter().chain(&self.fields.ground_truth).cloned().collect(),
            ..conversation::read(&row, &self.fields, !columns.is_empty())?
        })
        .map(|task| Task { fields: row, columns, ..task })
    }

    pub fn has(row: &Json, path: &str) -> bool {
        at(row, path).is_some()
    }

    fn tags(&self, row: &Json) -> Vec<String> {
        let mut tags = Vec::new();
        let mut add = |path: &str| {
            let Some(found) = at(row, path) else { return };
            let name = path.rsplit('.').next().filter(|name| !TAG_LISTS.contains(name));
            tags.extend(labels(&found).into_iter().map(|label| match name {
                Some(name) => format!("{name}:{label}"),
                None => label,
            }));
        };
        match &self.fields.tags {
            Some(paths) => paths.iter().for_each(|path| add(path)),
            None => TAG_LISTS.iter().chain(TAGS).for_each(|path| add(path)),
        }
        tags
    }
}
