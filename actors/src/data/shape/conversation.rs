//! A row's prompt, and the answers that come with it.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::{
    Fields,
    field::{Field, as_text, at, find},
    turn::turns,
};
use crate::types::{ChatMessage, Task};

pub(super) const PROMPTS: &[&str] = &["prompt", "messages", "question", "instruction", "query", "conversations"];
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
            let advice = if has_cells { ". The first row must name the columns" } else { "" };
            bail!("no prompt under `{wanted}`; the row has {has:?}, and `run.fields.prompt` can name one{advice}")
        }
    };
    if let Some(answer) = messages.pop_if(|last| last.role == "assistant") {
        // Under this name it is the start of an answer, which can't be continued.
        ensure!(name != "prompt" || fields.prompt.is_some(), "`prompt` ends with the assistant's turn");
        completion = completion.or(Some(answer.text()));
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
    turns.into_iter().rfind(|turn| turn.role == "assistant").map(|turn| turn.text())
}
