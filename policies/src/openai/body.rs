//! What is sent in a chat completion request.

use std::{collections::HashSet, sync::LazyLock};

use anyhow::Result;
use regex::Regex;
use rubrium_actors::{ChatMessage, Form, Request, Sampling, escape_all};
use serde_json::{Map, Value as Json, json};

/// The control tokens of the common chat templates. A server would encode these as tokens, wherever they stand.
static CONTROL_TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(<)([|｜][^\s<>]{1,40}[|｜]>|/?s>|(?:start|end)_of_turn>|[be]os>)|(\[)(/?(?:INST|SYSTEM_PROMPT)\])")
        .expect("valid")
});

const LIMITS: [&str; 2] = ["max_tokens", "max_completion_tokens"];
pub const LOGPROBS: [&str; 2] = ["logprobs", "top_logprobs"];
const TEMPLATE_SETTINGS: &str = "chat_template_kwargs";
/// A field of `extra` with which a scenario has its own say on thinking.
const THINKING_SETTINGS: [&str; 4] = [TEMPLATE_SETTINGS, "reasoning_effort", "reasoning", "thinking"];

pub struct Body {
    pub fields: Map<String, Json>,
    /// Whether it asks the model to think, or not to.
    pub thinking: Option<bool>,
    /// Whether the scenario left the limit on its output to us.
    pub has_default_limit: bool,
    /// Fields that only spell out a default or a preference, and so can go if the server refuses them.
    optional: Vec<&'static str>,
}

impl Body {
    pub fn new(model: &str, messages: Vec<ChatMessage>) -> Self {
        let messages: Vec<Json> = messages.iter().map(message).collect();
        let fields = [("model".into(), model.into()), ("messages".into(), json!(messages))].into_iter().collect();
        Self { fields, thinking: None, has_default_limit: false, optional: Vec::new() }
    }

    /// A question that takes a word to answer.
    pub fn trial(model: &str, thinking: Option<bool>) -> Self {
        let mut body = Self::new(model, vec![ChatMessage::new("user", "Reply Yes or No: is 2 even?")]);
        body.limit(&Sampling::default(), Sampling::default().output_limit());
        body.think(None, thinking);
        body
    }

    /// Defaults are sent too, since llama.cpp and vLLM would otherwise apply their own.
    pub fn sample(model: &str, messages: Vec<ChatMessage>, tools: &[Json], sampling: &Sampling, seed: u64) -> Self {
        let (mut body, stop) = (Self::new(model, messages), sampling.stop_strings());
        body.fields.extend((!tools.is_empty()).then(|| ("tools".into(), tools.iter().map(tool).collect())));
        body.fields.extend((!stop.is_empty()).then(|| ("stop".into(), stop.into())));
        body.draw(sampling, seed);
        body.limit(sampling, sampling.output_limit());
        body.think(sampling.thinking, None);
        body.fields.extend(sampling.ignore_eos.filter(|&ignore| ignore).map(|_| ("ignore_eos".into(), true.into())));
        body
    }

    /// A greedy one is warmed for the retries after `unreadable` replies, which would only get the same again.
    pub fn verdict(model: &str, request: &Request, form: &Form, sampling: &Sampling, unreadable: u32) -> Result<Self> {
        let mut body = Self::new(model, request.messages()?);
        if sampling.temperature.is_some_and(|temperature| temperature > 0.0) {
            body.draw(sampling, request.seed().wrapping_add(unreadable.into()));
        } else {
            body.set("temperature", None, if unreadable < 2 { 0.0 } else { 0.7 });
        }
        body.set(LOGPROBS[0], None, true);
        body.set(LOGPROBS[1], None, form.top_logprobs());
        // A schema also stops a judge that rambles where one word was asked for.
        if !form.is_bare() || unreadable > 0 {
            let schema = json!({ "name": "verdict", "strict": true, "schema": form.schema() });
            body.set("response_format", None, json!({ "type": "json_schema", "json_schema": schema }));
        }
        body.limit(sampling, if form.is_bare() { 512 } else { 1024 + 128 * form.items.unwrap_or(0) });
        body.think(sampling.thinking, Some(false));
        Ok(body)
    }

    fn draw(&mut self, sampling: &Sampling, seed: u64) {
        self.set("temperature", sampling.temperature, 1.0);
        if sampling.temperature != Some(0.0) {
            self.set("top_p", sampling.top_p, 1.0);
            // SGLang takes only -1 for no limit.
            self.set("top_k", sampling.top_k.filter(|&k| k > 0).map(|k| k as i64), -1);
            self.set("min_p", None, 0.0);
            self.set("seed", None, seed % (1 << 31));
        }
    }

    fn limit(&mut self, sampling: &Sampling, default: usize) {
        self.has_default_limit = sampling.max_tokens.is_none();
        self.fields.insert(LIMITS[0].into(), sampling.max_tokens.map_or(default, usize::from).into());
    }

    fn think(&mut self, chosen: Option<bool>, default: Option<bool>) {
        self.thinking = chosen.or(default);
        let Some(thinking) = self.thinking else { return };
        self.optional.extend(chosen.is_none().then_some(TEMPLATE_SETTINGS));
        self.fields.insert(TEMPLATE_SETTINGS.into(), json!({ "enable_thinking": thinking }));
    }

    /// Adds the scenario's own fields, and takes out the defaults that would go against them.
    pub fn extend(&mut self, extra: &Map<String, Json>) {
        let has_any = |fields: &[&str]| fields.iter().any(|field| extra.contains_key(*field));
        if has_any(&LIMITS) {
            self.drop_limit();
        }
        if has_any(&THINKING_SETTINGS) && self.optional.contains(&TEMPLATE_SETTINGS) {
            self.fields.shift_remove(TEMPLATE_SETTINGS);
        }
        if extra.get(LOGPROBS[0]) == Some(&false.into()) {
            self.fields.shift_remove(LOGPROBS[1]);
        }
        for (field, value) in extra {
            match (self.fields.get_mut(field), value) {
                (Some(Json::Object(own)), Json::Object(more)) if field == TEMPLATE_SETTINGS => own.extend(more.clone()),
                _ => _ = self.fields.insert(field.clone(), value.clone()),
            }
        }
    }

    pub fn output_limit(&self) -> Option<usize> {
        LIMITS.iter().find_map(|field| self.fields.get(*field)?.as_u64()).map(|most| most as usize)
    }

    pub fn raise_limit(&mut self, more: usize) {
        self.fields.insert(LIMITS[0].into(), (self.output_limit().unwrap_or(0) + more).into());
    }

    pub fn drop_limit(&mut self) {
        self.has_default_limit = false;
        self.fields.shift_remove(LIMITS[0]);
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
            let other_name = match *field {
                "response_format" => "json_schema",
                TEMPLATE_SETTINGS => "chat_template",
                // Each is an error without the other. Gemini writes `Logprobs`.
                "logprobs" | "top_logprobs" => "ogprobs",
                field => field,
            };
            complaint.contains(field) || complaint.contains(other_name)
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

/// A zero-width space keeps each control token text.
fn as_text(text: &str) -> String {
    CONTROL_TOKEN.replace_all(text, "$1$3\u{200b}$2$4").into()
}

/// `return` is transformers' own addition.
fn tool(schema: &Json) -> Json {
    let mut schema = escape_all(schema.clone(), &as_text);
    schema["function"].as_object_mut().map(|function| function.shift_remove("return"));
    schema
}

/// Servers take a call's arguments as JSON text.
fn message(turn: &ChatMessage) -> Json {
    let mut message = json!(turn.escaped(&as_text));
    for call in message.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments").filter(|given| !given.is_string()) {
            *arguments = arguments.to_string().into();
        }
    }
    message
}
