//! How each family of models writes its calls to tools.

use anyhow::{Context, Result, ensure};
use rubrium_actors::ChatMessage;
use serde_json::{Deserializer, Map, Value as Json, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolFormat {
    /// JSON in `<tool_call>`: Qwen, SmolLM3, Granite 4, and any model whose template knows nothing of tools.
    Hermes,
    /// `<function=NAME>` and `<parameter=NAME>` in `<tool_call>`.
    Qwen3Coder,
    /// `NAME(KEY=JSON, ...)`, a line each, in `<function_calls>`.
    Olmo3,
    /// `[TOOL_CALLS]`, then a JSON list, or `NAME[ARGS]JSON`.
    Mistral,
    /// `<|tool_call|>`, then a JSON list: Granite 3 and Phi-4-mini.
    Listed,
    /// The whole reply is JSON, with `name` and `parameters`.
    Llama3,
}

impl ToolFormat {
    pub fn of_template(source: &str) -> Self {
        let signs = [
            ("<function=", Self::Qwen3Coder),
            ("<function_calls>", Self::Olmo3),
            ("[TOOL_CALLS]", Self::Mistral),
            ("<|tool_call|>", Self::Listed),
            ("<|tool|>", Self::Listed),
            ("ipython", Self::Llama3),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map_or(Self::Hermes, |(_, format)| format)
    }

    /// What opens calls, what closes them, and what else stands in them. A tokenizer may have these as control tokens.
    pub fn markers(self) -> [&'static str; 3] {
        match self {
            Self::Hermes | Self::Qwen3Coder => ["<tool_call>", "</tool_call>", ""],
            Self::Olmo3 => ["<function_calls>", "</function_calls>", ""],
            Self::Mistral => ["[TOOL_CALLS]", "", "[ARGS]"],
            Self::Listed => ["<|tool_call|>", "<|/tool_call|>", ""],
            Self::Llama3 => ["", "", ""],
        }
    }

    /// For a template that would leave calls out. Each is `{name, arguments}`.
    pub fn write(self, calls: &[Json]) -> String {
        match self {
            Self::Listed => format!("{}{}", self.markers()[0], json!(calls)),
            _ => Vec::from_iter(calls.iter().map(ChatMessage::call_as_text)).join("\n"),
        }
    }

    /// What a reply says beside its calls, and each call as `{name, arguments}`. An error is worded for the model.
    pub fn read(self, reply: &str, tools: &[Json]) -> Result<(String, Vec<Json>)> {
        if self == Self::Llama3 {
            let is_call =
                reply.trim_start().starts_with('{') && reply.contains("\"name\"") && reply.contains("\"parameters\"");
            return Ok(if is_call {
                (String::new(), self.read_calls(reply, tools)?.0)
            } else {
                (reply.into(), Vec::new())
            });
        }
        // Granite 3.1 is asked for the one marker, and writes the other.
        let is_as_hermes = self == Self::Listed && !reply.contains(self.markers()[0]);
        let [opening, closing, _] = if is_as_hermes { Self::Hermes } else { self }.markers();
        let (mut text, mut calls, mut rest) = (String::new(), Vec::new(), reply);
        while let Some((before, inside)) = rest.split_once(opening) {
            let (found, after) = self.read_calls(inside, tools)?;
            // A stop string may have taken the closing tag.
            rest = after.trim_start().strip_prefix(closing).unwrap_or(after);
            text += before;
            calls.extend(found);
        }
        text += rest;
        Ok((if calls.is_empty() { text } else { text.trim().into() }, calls))
    }

    /// Also returns what follows them.
    fn read_calls<'a>(self, text: &'a str, tools: &[Json]) -> Result<(Vec<Json>, &'a str)> {
        let (found, rest) = match self {
            Self::Olmo3 => pythonic(text)?,
            Self::Qwen3Coder => tagged(text, tools)?,
            Self::Mistral if !text.trim_start().starts_with('[') => {
                let (name, arguments) = text.split_once("[ARGS]").context("it has no `[ARGS]`")?;
                let (arguments, rest) = leading_json(arguments)?;
                (json!({ "name": name.trim(), "arguments": arguments }), rest)
            }
            _ => leading_json(text)?,
        };
        let calls = if let Json::Array(calls) = found { calls } else { vec![found] };
        ensure!(!calls.is_empty(), "it names no tool");
        let tidy = |call: &Json| {
            let name = call["name"].as_str().context("it has no `name`")?;
            let arguments = call.get("arguments").or(call.get("parameters")).cloned().unwrap_or(json!({}));
            ensure!(arguments.is_object(), "its arguments must be a JSON object");
            Ok(json!({ "name": name, "arguments": arguments }))
        };
        Ok((calls.iter().map(tidy).collect::<Result<_>>()?, rest))
    }
}

/// Read by JSON's own rules, so that a closing tag inside a string ends nothing.
fn leading_json(text: &str) -> Result<(Json, &str)> {
    let mut values = Deserializer::from_str(text).into_iter::<Json>();
    let value = values.next().context("it is empty")?.context("it is not JSON")?;
    Ok((value, &text[values.byte_offset()..]))
}

fn pythonic(mut rest: &str) -> Result<(Json, &str)> {
    let mut calls = Vec::new();
    while !rest.trim_start().starts_with('<') && !rest.trim().is_empty() {
        let (name, mut inside) = rest.split_once('(').context("it has no `(`")?;
        let mut arguments = Map::new();
        rest = loop {
            inside = inside.trim_start_matches([',', ' ', '\n']);
            if let Some(after) = inside.strip_prefix(')') {
                break after;
            }
            let (key, value) = inside.split_once('=').context("each argument must read `name=value`")?;
            // To JSON, a bare word or number runs on into a `)`.
            let is_bare = !value.trim_start().starts_with(['"', '[', '{']);
            let end = value.find([',', ')']).filter(|_| is_bare).unwrap_or(value.len());
            let (found, after) = leading_json(&value[..end])?;
            arguments.insert(key.trim().into(), found);
            inside = &value[end - after.len()..];
        };
        calls.push(json!({ "name": name.trim(), "arguments": arguments }));
    }
    Ok((calls.into(), rest))
}

/// Values are bare text, so only the tool's schema says which are strings.
fn tagged<'a>(text: &'a str, tools: &[Json]) -> Result<(Json, &'a str)> {
    let named = |text: &'a str, tag: &str| text.trim_start().strip_prefix(tag)?.split_once('>');
    let (name, mut rest) = named(text, "<function=").context("it has no `<function=NAME>`")?;
    let tool = tools.iter().map(|tool| &tool["function"]).find(|tool| tool["name"] == name).unwrap_or(&Json::Null);
    let mut arguments = Map::new();
    while let Some((key, inside)) = named(rest, "<parameter=") {
        let (value, after) = inside.split_once("</parameter>").context("it has no `</parameter>`")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let typed = match value {
            _ if tool["parameters"]["properties"][key]["type"] == "string" => None,
            "True" | "False" => Some(json!(value == "True")),
            _ => serde_json::from_str(value).ok(),
        };
        arguments.insert(key.into(), typed.unwrap_or_else(|| value.into()));
        rest = after;
    }
    let rest = rest.trim_start().strip_prefix("</function>").context("it has no `</function>`")?;
    Ok((json!({ "name": name, "arguments": arguments }), rest))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{ToolFormat::*, *};

    #[test]
    fn granites_list_is_read_and_a_reply_without_calls_is_left_alone() {
        let call = json!({ "name": "add", "arguments": { "a": 1 } });
        for marker in ["<|tool_call|>", "<tool_call>"] {
            let read = Listed.read(&format!("{marker}[{call}]"), &[]).unwrap();
            assert_eq!(read, (String::new(), vec![call.clone()]));
        }
        for format in [Hermes, Qwen3Coder, Olmo3, Mistral, Listed, Llama3] {
            assert_eq!(format.read(r#" {"name": "Ada"} "#, &[]).unwrap(), (r#" {"name": "Ada"} "#.into(), vec![]));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn any_reply_gives_named_calls_or_an_error(
            reply in r#"(<tool_call>|</tool_call>|<function=f>|</function>|<parameter=é>|</parameter>|<function_calls>|\[TOOL_CALLS\]|\[ARGS\]|<\|tool_call\|>|\{"name":"f"|,"parameters":|f\(|a=|[\[\]{})",1é \n]){0,12}"#,
        ) {
            for format in [Hermes, Qwen3Coder, Olmo3, Mistral, Listed, Llama3] {
                let calls = format.read(&reply, &[]).map(|(_, calls)| calls).unwrap_or_default();
                prop_assert!(calls.iter().all(|call| call["name"].is_string() && call["arguments"].is_object()));
            }
        }
    }
}
