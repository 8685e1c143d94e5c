//! One turn of a conversation.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value as Json, json};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChatMessage {
    pub role: String,
    #[serde(deserialize_with = "text_or_null")]
    pub content: String,
    /// Each is `{id, type, function: {name, arguments}}`, with the arguments as an object, as chat templates take it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Json>,
    /// In a tool's turn, the call that it answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// In a tool's turn, the tool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What a speaker thought before its own turn, for chat templates that keep that.
    #[serde(skip)]
    pub thinking: String,
}

fn text_or_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl ChatMessage {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// An entry of `tool_calls`. `function` is `{name, arguments}`.
    pub fn tool_call(id: &str, function: Json) -> Json {
        json!({ "id": id, "type": "function", "function": function })
    }

    pub fn tool_result(call: &Json, content: impl Into<String>) -> Self {
        let [tool_call_id, name] = [&call["id"], &call["function"]["name"]].map(|text| text.as_str().map(Into::into));
        Self { tool_call_id, name, ..Self::new("tool", content) }
    }

    /// `{name, arguments}`, as a completion holds it, and as a model that knows no other format writes it.
    pub fn call_as_text(function: &Json) -> String {
        format!("<tool_call>\n{function}\n</tool_call>")
    }

    /// The content and then the calls, for a reader that takes only text.
    pub fn text(&self) -> String {
        let calls = self.tool_calls.iter().map(|call| Self::call_as_text(&call["function"]));
        let content = Some(self.content.clone()).filter(|content| !content.is_empty());
        content.into_iter().chain(calls).collect::<Vec<_>>().join("\n")
    }

    /// With `escape` applied to every text in it, so that none can pass for a model's markup.
    pub fn escaped(&self, escape: &dyn Fn(&str) -> String) -> Self {
        let [role, content, thinking] = [&self.role, &self.content, &self.thinking].map(|text| escape(text));
        let [tool_call_id, name] = [&self.tool_call_id, &self.name].map(|text| text.as_deref().map(escape));
        let tool_calls = self.tool_calls.iter().map(|call| escape_all(call.clone(), escape)).collect();
        Self { role, content, tool_calls, tool_call_id, name, thinking }
    }
}

pub fn escape_all(json: Json, escape: &dyn Fn(&str) -> String) -> Json {
    match json {
        Json::String(text) => escape(&text).into(),
        Json::Array(items) => items.into_iter().map(|item| escape_all(item, escape)).collect(),
        Json::Object(fields) => {
            fields.into_iter().map(|(key, value)| (escape(&key), escape_all(value, escape))).collect()
        }
        scalar => scalar,
    }
}
