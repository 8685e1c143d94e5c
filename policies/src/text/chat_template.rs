//! A model's chat template, in the dialect of Jinja that transformers gives it.

use anyhow::{Context, Result};
use minijinja::{
    Environment, Error, ErrorKind, Value,
    value::{Kwargs, Serde, ValueKind},
};
use regex::Regex;
use rubrium_actors::jinja_environment;
use serde_json::{Map, Value as Json};

use super::TextFiles;

pub fn compile(files: &TextFiles, settings: &Json) -> Result<Environment<'static>> {
    let in_settings = match &settings["chat_template"] {
        Json::Array(named) => {
            named.iter().find(|entry| entry["name"] == "default").and_then(|entry| entry["template"].as_str())
        }
        single => single.as_str(),
    };
    let source = files.text("chat_template.jinja").ok().or(in_settings);
    from_source(source.context("the model has no chat template, in chat_template.jinja or tokenizer_config.json")?)
}

pub fn from_source(source: &str) -> Result<Environment<'static>> {
    let mut environment = jinja_environment();
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| jiff::ZonedDateTime::now().strftime(&format).to_string());
    environment.add_filter("tojson", to_json);
    // As in Python. Templates ask these before they take the length of `tools`, which is none.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    // This tag marks the model's own words for a trainer, and otherwise only opens a scope.
    let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("valid");
    let source = generation.replace_all(source, "${1}with$2").into_owned();
    environment.add_template_owned("chat", source).context("the model's chat template doesn't compile")?;
    Ok(environment)
}

/// Python's `json.dumps`, where Jinja's own filter would escape for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    // Strings hold no raw line breaks, so all of these are the layout's.
    let pretty = format!("{json:#}");
    let lines = pretty.split('\n').map(|line| (line.len() - line.trim_start().len(), line.trim_start()));
    Ok(match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            Vec::from_iter(lines.map(|(spaces, line)| " ".repeat(spaces / 2 * indent.min(16)) + line)).join("\n")
        }
        None if options.has("separators") => json.to_string(),
        None => lines.flat_map(|(_, line)| [line, if line.ends_with(',') { " " } else { "" }]).collect(),
    })
}

/// `named_tokens` are `bos_token` and the like.
pub fn render(
    template: &Environment,
    named_tokens: &Map<String, Json>,
    messages: Json,
    tools: Json,
    thinking: Option<bool>,
) -> Result<String> {
    let mut context = named_tokens.clone();
    context.insert("messages".into(), messages);
    context.insert("add_generation_prompt".into(), true.into());
    context.extend([("tools".into(), tools), ("documents".into(), Json::Null)]);
    context.extend(thinking.map(|thinking| ("enable_thinking".into(), thinking.into())));
    template.get_template("chat")?.render(Serde(context)).context("the model's chat template failed")
}
