//! Lets a role read more of a row than a task holds, by the same paths and in the same forms.

use anyhow::{Context, Result, bail};
use serde_json::Value as Json;

use super::{
    IDS,
    conversation::PROMPTS,
    field::{Field, as_text, at, find, is_same_name},
    rubric::RUBRICS,
    turn::turns,
};
use crate::types::{ChatMessage, Task};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub fields: &'a Json,
    /// The names of a spreadsheet's columns. Empty for any other row.
    pub columns: &'a [String],
}

impl Task {
    pub fn view(&self) -> View<'_> {
        View { fields: &self.fields, columns: &self.columns }
    }
}

impl View<'_> {
    /// The value at a dotted path, with a list or object that is held as text spelt out.
    pub fn get(&self, path: &str) -> Result<Option<Json>> {
        Ok(at(self.fields, path).map(Field::unpacked).transpose()?.map(|found| Json::clone(&found)))
    }

    pub fn has(&self, path: &str) -> bool {
        at(self.fields, path).is_some()
    }

    /// Whether the row has a place for this field, even an empty one.
    pub fn names(&self, field: &str) -> bool {
        let keys = self.fields.as_object().into_iter().flat_map(|fields| fields.keys());
        keys.chain(self.columns).any(|name| is_same_name(name, field))
    }

    pub fn has_rubric(&self) -> bool {
        find(self.fields, &None, RUBRICS).is_some()
    }

    pub fn id(&self) -> Option<String> {
        find(self.fields, &None, IDS).map(|id| as_text(&id))
    }

    /// What the usual field for a prompt holds, less any answer at its end.
    pub fn prompt(&self) -> Option<Vec<ChatMessage>> {
        let mut turns = turns(find(self.fields, &None, PROMPTS)?, "user", !self.columns.is_empty()).ok()?;
        turns.pop_if(|last| last.role == "assistant");
        Some(turns).filter(|turns| !turns.is_empty())
    }

    /// The answers at a path: a text, a list of texts, or the last turn of a conversation. Empty if there are none.
    pub fn answers(&self, path: &str) -> Result<Vec<String>> {
        let Some(found) = at(self.fields, path) else { return Ok(Vec::new()) };
        let has_cells = !self.columns.is_empty();
        // In any other column, a list is what the model wrote.
        let found = if has_cells && is_same_name(path, "responses") { found.unpacked()? } else { found };
        let form = || format!("`{path}` must be text, a list of texts or a list of messages");
        let text = |text: &Json| text.as_str().map(str::to_owned).with_context(form);
        let has_no_role = |turn: &Json| find(turn, &None, &["role", "from"]).is_none();
        match &*found {
            Json::Array(texts) if !texts.iter().any(Json::is_object) => return texts.iter().map(text).collect(),
            Json::Array(turns) if turns.iter().all(has_no_role) => {
                return turns.last().map(|turn| text(&turn["content"])).into_iter().collect();
            }
            Json::Bool(_) => bail!(form()),
            _ => {}
        }
        let last = turns(found, "assistant", has_cells)?.pop();
        Ok(last.filter(|turn| turn.role == "assistant").iter().map(ChatMessage::text).collect())
    }
}
