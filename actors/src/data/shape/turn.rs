//! The turns of a conversation, with the tools that they call.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};
use serde_json::{Value as Json, json};

use super::field::{Field, as_text, at, find};
use crate::{data::container::parse_json, types::ChatMessage};

/// A list of messages, or plain text as one turn by `role`.
pub(super) fn turns(found: Field, role: &str, has_cells: bool) -> Result<Vec<ChatMessage>> {
    let found = if has_cells && found.as_str().is_some_and(is_conversation) { found.unpacked()? } else { found };
    match &*found {
        Json::Array(items) => {
            let parse = |(n, item)| message(item).with_context(|| format!("`{}[{n}]`", found.name));
            items.iter().enumerate().map(parse).collect::<Result<_>>().map(with_call_ids)
        }
        Json::Object(_) => Ok(vec![message(&found).with_context(|| format!("`{}`", found.name))?]),
        // An answer may be a bare number, but a prompt that is one is in the wrong column.
        text if text.is_string() || role == "assistant" => Ok(vec![ChatMessage::new(role, as_text(text))]),
        _ => bail!("`{}` must be text or a list of {{role, content}}", found.name),
    }
}

fn is_conversation(text: &str) -> bool {
    let key = text.trim_start().strip_prefix('[').and_then(|list| list.trim_start().strip_prefix('{'));
    let key = key.unwrap_or_default().trim_start().trim_start_matches(['"', '\'']);
    key.split_once(['"', '\'']).is_some_and(|(key, _)| ["role", "content", "from", "value"].contains(&key))
}

fn message(item: &Json) -> Result<ChatMessage> {
    let role = find(item, &None, &["role", "from"]);
    let role = match role.as_ref().and_then(|role| role.as_str()).context("a message needs `role` and `content`")? {
        "human" => "user",
        "gpt" => "assistant",
        "function" => "tool",
        role => role,
    };
    let tool_calls = tool_calls(item)?;
    let content = match find(item, &None, &["content", "value"]).as_deref() {
        Some(Json::String(text)) => text.clone(),
        Some(Json::Array(parts)) => {
            let text = |part: &Json| part.get("text").unwrap_or(part).as_str().map(str::to_owned);
            parts.iter().map(text).collect::<Option<_>>().context("`content` has a part that is not text")?
        }
        Some(result) if role == "tool" => as_text(result),
        None if !tool_calls.is_empty() => String::new(),
        _ => bail!("`content` must be text or a list of text parts"),
    };
    let of_tool = |name| (role == "tool").then(|| at(item, name)).flatten().map(|found| as_text(&found));
    let (tool_call_id, name) = (of_tool("tool_call_id"), of_tool("name"));
    Ok(ChatMessage { tool_calls, tool_call_id, name, ..ChatMessage::new(role, content) })
}

/// In the form that chat templates take, whether they were in OpenAI's, its older one or that.
fn tool_calls(item: &Json) -> Result<Vec<Json>> {
    let Some(found) = find(item, &None, &["tool_calls", "function_call"]) else { return Ok(Vec::new()) };
    let found = found.unpacked()?;
    let call = |call: &Json| {
        let function = call.get("function").unwrap_or(call);
        let name = function["name"].as_str().with_context(|| format!("a call in `{}` has no `name`", found.name))?;
        let arguments = match &function["arguments"] {
            Json::Null => json!({}),
            given => given.as_str().and_then(|text| parse_json(text).ok()).unwrap_or_else(|| given.clone()),
        };
        Ok(json!({ "id": call["id"], "type": "function", "function": { "name": name, "arguments": arguments } }))
    };
    match &*found {
        Json::Array(calls) => calls.iter().map(call).collect(),
        Json::String(text) if text.is_empty() => Ok(Vec::new()),
        only => Ok(vec![call(only)?]),
    }
}

/// Servers need an id to pair each call with its result. Where the file has none, they pair in order.
fn with_call_ids(mut turns: Vec<ChatMessage>) -> Vec<ChatMessage> {
    let (mut unanswered, mut count) = (VecDeque::new(), 0);
    for turn in &mut turns {
        if turn.role == "tool" {
            turn.tool_call_id = turn.tool_call_id.take().or(unanswered.pop_front());
            continue;
        }
        unanswered.clear();
        for call in &mut turn.tool_calls {
            count += 1;
            let id = call["id"].as_str().map_or_else(|| format!("call{count:05}"), str::to_owned);
            call["id"] = id.as_str().into();
            unanswered.push_back(id);
        }
    }
    turns
}
