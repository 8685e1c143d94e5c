//! What is sent in a chat completion request.

use std::{collections::HashSet, sync::LazyLock};

use regex::Regex;
use rubrium_actors::{ChatMessage, Form, Sampling};
use serde_json::{Map, Value as Json, json};

/// The control tokens of the common chat templates. A server would encode these as tokens, wherever they stand.
static CONTROL_TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(<)([|｜][^\s<>]{1,40}[|｜]>|/?s>|(?:start|end)_of_turn>|[be]os>)|(\[)(/?(?:INST|SYSTEM_PROMPT)\])")
        .expect("valid")
});

pub struct Body {
    pub fields: Map<String, Json>,
    /// Fields that only spell out a default or a preference, and so can go if the server refuses them.
    optional: Vec<&'static str>,
}

impl Body {
    pub fn new(model: &str, messages: Vec<ChatMessage>) -> Self {
        let messages: Vec<Json> = messages.iter().map(message).collect();
        let fields = [("model".into(), model.into()), ("messages".into(), json!(messages))].into_iter().collect();
        Self { fields, optional: Vec::new() }
    }

    /// Defaults are sent too, since llama.cpp and vLLM would otherwise apply their own.
    pub fn sample(model: &str, messages: Vec<ChatMessage>, sampling: &Sampling, seed: u64) -> Self {
        let mut body = Self::new(model, messages);
        body.set("temperature", sampling.temperature, 1.0);
        if sampling.temperature != Some(0.0) {
            body.set("top_p", sampling.top_p, 1.0);
            // SGLang takes only -1 for no limit.
            body.set("top_k", sampling.top_k.filter(|&k| k > 0).map(|k| k as i64), -1);
            body.set("min_p", None, 0.0);
            body.set("seed", None, seed % (1 << 31));
        }
        body.limit(&Sampling { max_tokens: sampling.output_limit().try_into().ok(), ..*sampling });
        body.fields.extend(sampling.ignore_eos.filter(|&ignore| ignore).map(|_| ("ignore_eos".into(), true.into())));
        body
    }

    /// Greedy, but for the retries after `unreadable` replies, which would only get the same again.
    pub fn verdict(model: &str, messages: Vec<ChatMessage>, form: &Form, sampling: &Sampling, unreadable: u32) -> Self {
        let mut body = Self::new(model, messages);
        body.set("temperature", None, if unreadable < 2 { 0.0 } else { 0.7 });
        if !form.is_bare() {
            let schema = json!({ "name": "verdict", "strict": true, "schema": form.schema() });
            body.set("response_format", None, json!({ "type": "json_schema", "json_schema": schema }));
        }
        body.limit(sampling);
        body
    }

    pub fn limit(&mut self, sampling: &Sampling) {
        self.fields.extend(sampling.max_tokens.map(|most| ("max_tokens".into(), most.get().into())));
        let thinking = |thinking| ("chat_template_kwargs".into(), json!({ "enable_thinking": thinking }));
        self.fields.extend(sampling.thinking.map(thinking));
    }

    fn set<T: Into<Json> + PartialEq>(&mut self, field: &'static str, chosen: Option<T>, default: T) {
        self.optional.extend(chosen.as_ref().is_none_or(|chosen| *chosen == default).then_some(field));
        self.fields.insert(field.into(), chosen.unwrap_or(default).into());
    }

    /// Leaves out what the server has refused, where that changes nothing that the scenario asked for.
    pub fn adapt(&mut self, refused: &HashSet<&'static str>) {
        self.fields.retain(|field, _| !(refused.contains(field.as_str()) && self.optional.contains(&field.as_str())));
        if let Some(most) = refused.get("max_tokens").and_then(|field| self.fields.shift_remove(*field)) {
            self.fields.insert("max_completion_tokens".into(), most);
        }
    }

    /// The fields that a server's complaint is about, and that [`Self::adapt`] can do without.
    pub fn avoidable(&self, complaint: &str) -> Vec<&'static str> {
        let is_named = |field: &&str| {
            complaint.contains(field) || (*field == "response_format" && complaint.contains("json_schema"))
        };
        let renamed = complaint.contains("max_completion_tokens") && complaint.contains("nsupported");
        let named = self.optional.iter().copied().filter(is_named).chain(renamed.then_some("max_tokens"));
        named.filter(|field| self.fields.contains_key(*field)).collect()
    }

    /// Whether a complaint is about a setting, which every other request would have too.
    pub fn is_blamed_by(&self, complaint: &str) -> bool {
        self.fields.keys().skip(2).any(|field| complaint.contains(field))
    }

    pub fn text(&self) -> String {
        self.fields["messages"].as_array().into_iter().flatten().filter_map(|turn| turn["content"].as_str()).collect()
    }
}

/// Servers take a call's arguments as JSON text.
fn message(turn: &ChatMessage) -> Json {
    // A zero-width space keeps each control token text.
    let mut message = turn.escaped(&|text| CONTROL_TOKEN.replace_all(text, "$1$3\u{200b}$2$4").into());
    for call in message.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments").filter(|given| !given.is_string()) {
            *arguments = arguments.to_string().into();
        }
    }
    message
}
