//! Tasks as a CSV file in which no cell starts like a formula, though no text is changed to that end.

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use rubrium_actors::{ChatMessage, Criterion};
use serde_json::{Value as Json, json};

use super::{
    found::Found,
    rows::{Row, object},
};

/// Without it, Excel doesn't take the file for UTF-8.
const BYTE_ORDER_MARK: &str = "\u{feff}";
const HISTORY: &str = "rubric_history";
/// The fields that may be a conversation, each with whose turn plain text is.
const TURNS: [(&str, &str); 4] =
    [("prompt", "user"), ("completion", "assistant"), ("chosen", "assistant"), ("rejected", "assistant")];

pub fn write(rows: Vec<Row>) -> Result<String> {
    let first = ["id", "prompt", "rubric", HISTORY].map(String::from);
    let names: IndexSet<_> = first.into_iter().chain(rows.iter().flat_map(|row| row.fields.keys().cloned())).collect();
    let mut sheet = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    let advice =
        "starts like a spreadsheet's formula, and can't be written otherwise; choose an --out that ends in .jsonl";
    for name in &names {
        ensure!(!is_formula(name), "the name of the field `{name}` {advice}");
    }
    sheet.write_record(&names)?;
    for row in &rows {
        for name in &names {
            let cell = cell(row, name);
            ensure!(!is_formula(&cell), "`{name}` of the task {} {advice}", row.fields["id"]);
            sheet.write_field(cell)?;
        }
        sheet.write_record(None::<&[u8]>)?;
    }
    Ok(format!("{BYTE_ORDER_MARK}{}", String::from_utf8(sheet.into_inner()?)?))
}

fn is_formula(cell: &str) -> bool {
    let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
    !is_number && cell.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
}

fn cell(row: &Row, name: &str) -> String {
    let role = TURNS.iter().find(|(field, _)| *field == name).map(|(_, role)| role);
    match (name, row.fields.get(name), role) {
        ("rubric", ..) => rubric(&Vec::from_iter(row.own.iter().chain(row.found.iter().map(|one| &one.criterion)))),
        (HISTORY, ..) => lines(row.found.iter().map(history), row.own.len() + 1),
        (_, None | Some(Json::Null), _) => String::new(),
        (_, Some(Json::String(text)), Some(role))
            if is_formula(text) || text.trim_start().starts_with('[') || text.contains('\r') =>
        {
            json!([ChatMessage::new(role, text)]).to_string()
        }
        (_, Some(Json::String(text)), _) => text.clone(),
        (_, Some(value), _) => value.to_string(),
    }
}

/// A criterion on each line: as text if that says all there is to say of each, and otherwise as JSON.
fn rubric(criteria: &[&Criterion]) -> String {
    let is_plain = |Criterion { text, tags, check, .. }: &&Criterion| {
        // A closing bracket may be read as a rank, as in `[Hard Rule]`.
        let is_line = text.trim() == text && !text.contains(char::is_control) && !text.contains(']');
        is_line && tags.is_empty() && check.is_none()
    };
    if criteria.iter().all(is_plain) {
        return lines(criteria.iter().map(|one| format!("{:+}: {}", one.weight, one.text)), 1);
    }
    format!("[{}]", Vec::from_iter(criteria.iter().map(|one| object(one).to_string())).join(",\n"))
}

fn history(found: &Found) -> String {
    let stages = |events: &[(u64, String)]| Vec::from_iter(events.iter().map(|(_, stage)| stage.as_str())).join(", ");
    let steps =
        found.history.chunk_by(|a, b| a.0 == b.0).map(|events| format!("step {}: {}", events[0].0, stages(events)));
    let more = (found.events_left_out > 0).then(|| format!("{} more events", found.events_left_out));
    Vec::from_iter(steps.chain(more)).join("; ")
}

/// The numbers tie a history to its criterion, and keep a weight's sign from starting a line.
fn lines(texts: impl Iterator<Item = String>, first: usize) -> String {
    Vec::from_iter(texts.zip(first..).map(|(text, number)| format!("{number}. {text}"))).join("\n")
}
