//! A row's prompt, and the answers that come with it.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::{
    Fields,
    field::{Field, as_text, at, find},
};
use crate::{ChatMessage, Task};

const PROMPTS: &[&str] = &["prompt", "messages", "question", "instruction", "query", "conversations"];
const COMPLETIONS: &[&str] = &["completion", "reference_answer"];

/// A task with its `messages`, `completion` and `preference`.
pub(super) fn read(row: &Json, fields: &Fields, has_cells: bool) -> Result<Task> {
    let said = |found: Option<Field>, role| found.map(|found| turns(found, role, has_cells)).transpose();
    let mut pair = match (find(row, &fields.chosen, &["chosen"]), find(row, &fields.rejected, &["rejected"])) {
        (None, None) => by_winner(row)?,
        (Some(chosen), Some(rejected)) => Some([chosen, rejected]),
        (Some(one), None) | (None, Some(one)) => {
            bail!("`{}` is half of a pair: give `chosen` and `rejected`", one.name)
        }
    }
    .map(|[chosen, rejected]| {
        anyhow::Ok([turns(chosen, "assistant", has_cells)?, turns(rejected, "assistant", has_cells)?])
    })
    .transpose()?;
    let mut completion = said(find(row, &fields.completion, COMPLETIONS), "assistant")?.and_then(last_answer);

    let (name, mut messages) = match (find(row, &fields.prompt, PROMPTS), &mut pair) {
        (Some(prompt), _) => (prompt.name, turns(prompt, "user", has_cells)?),
        (None, Some(pair)) if fields.prompt.is_none() => ("chosen", shared_start(pair)),
        (None, _) => {
            let has: Vec<_> = row.as_object().into_iter().flat_map(|row| row.keys()).take(20).collect();
            let wanted = fields.prompt.clone().unwrap_or_else(|| PROMPTS.join("`, `"));
            bail!("no prompt under `{wanted}`; the row has {has:?}, and `run.fields.prompt` can name one")
        }
    };
    if let Some(answer) = messages.pop_if(|last| last.role == "assistant") {
        // Under this name it is the start of an answer, which can't be continued.
        ensure!(name != "prompt" || fields.prompt.is_some(), "`prompt` ends with the assistant's turn");
        completion = completion.or(Some(answer.content));
    }
    let last = messages.last_mut().filter(|last| !last.content.trim().is_empty());
    let last = last.with_context(|| format!("`{name}` has no question"))?;
    ensure!(last.role != "assistant", "`{name}` ends with the assistant's turn, so there is nothing to answer");

    let text = |found: Field| Some(as_text(&found)).filter(|text| !text.is_empty());
    if let Some(input) = find(row, &fields.input, if name == "instruction" { &["input"] } else { &[] }).and_then(text) {
        last.content = format!("{}\n\n{input}", last.content);
    }
    if let Some(system) = find(row, &fields.system, &[]).and_then(text) {
        messages.insert(0, ChatMessage::new("system", system));
    }
    let preference = pair.map(|pair| pair.map(|turns| last_answer(turns).unwrap_or_default()));
    Ok(Task { messages, completion: completion.filter(|text| !text.is_empty()), preference, ..Task::default() })
}

/// `response_a` and `response_b`, with the winner first. A tie is no preference.
fn by_winner(row: &Json) -> Result<Option<[Field<'_>; 2]>> {
    let Some(winner) = at(row, "winner") else { return Ok(None) };
    let Some((a, b)) = at(row, "response_a").zip(at(row, "response_b")) else { return Ok(None) };
    match as_text(&winner).trim().to_lowercase().rsplit(['_', ' ']).next() {
        _ if as_text(&winner).to_lowercase().starts_with("tie") => Ok(None),
        Some("a") => Ok(Some([a, b])),
        Some("b") => Ok(Some([b, a])),
        _ => bail!("`winner` must be `response_a`, `response_b` or `tie`, not {}", *winner),
    }
}

/// The prompt of a pair that has none of its own: the turns before the answer or, in plain text, the shared words.
fn shared_start(pair: &mut [Vec<ChatMessage>; 2]) -> Vec<ChatMessage> {
    let [chosen, rejected] = pair;
    let ([chosen], [rejected]) = (&mut chosen[..], &mut rejected[..]) else {
        return pair[0].split_last().map_or_else(Vec::new, |(_, before)| before.to_vec());
    };
    let shared = chosen.content.char_indices().zip(rejected.content.chars()).take_while(|((_, a), b)| a == b);
    let end = shared.filter(|(_, c)| c.is_whitespace()).last().map_or(0, |((index, _), _)| index);
    rejected.content.drain(..end);
    vec![ChatMessage::new("user", chosen.content.drain(..end).as_str())]
}

fn last_answer(turns: Vec<ChatMessage>) -> Option<String> {
    turns.into_iter().rfind(|turn| turn.role == "assistant").map(|turn| turn.content)
}

/// A list of messages, or plain text as one turn by `role`.
fn turns(found: Field, role: &str, has_cells: bool) -> Result<Vec<ChatMessage>> {
    let is_conversation = |text: &str| {
        let key = text.trim_start().strip_prefix('[').and_then(|list| list.trim_start().strip_prefix('{'));
        let key = key.unwrap_or_default().trim_start().trim_start_matches(['"', '\'']);
        key.split_once(['"', '\'']).is_some_and(|(key, _)| ["role", "content", "from", "value"].contains(&key))
    };
    let found = if has_cells && found.as_str().is_some_and(is_conversation) { found.unpacked()? } else { found };
    match &*found {
        Json::Array(items) => {
            let parse = |(n, item)| message(item).with_context(|| format!("`{}[{n}]`", found.name));
            items.iter().enumerate().map(parse).collect()
        }
        Json::Object(_) => Ok(vec![message(&found).with_context(|| format!("`{}`", found.name))?]),
        // An answer may be a bare number, but a prompt that is one is in the wrong column.
        text if text.is_string() || role == "assistant" => Ok(vec![ChatMessage::new(role, as_text(text))]),
        _ => bail!("`{}` must be text or a list of {{role, content}}", found.name),
    }
}

fn message(item: &Json) -> Result<ChatMessage> {
    let role = find(item, &None, &["role", "from"]);
    let role = match role.as_ref().and_then(|role| role.as_str()).context("a message needs `role` and `content`")? {
        "human" => "user",
        "gpt" => "assistant",
        role => role,
    };
    let content = match find(item, &None, &["content", "value"]).as_deref() {
        Some(Json::String(text)) => text.clone(),
        Some(Json::Array(parts)) => {
            let text = |part: &Json| part.get("text").unwrap_or(part).as_str().map(str::to_owned);
            parts.iter().map(text).collect::<Option<_>>().context("`content` has a part that is not text")?
        }
        _ => bail!("`content` must be text or a list of text parts"),
    };
    Ok(ChatMessage::new(role, content))
}
