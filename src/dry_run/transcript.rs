//! One episode as text: what each node asked, and what it sent.

use std::sync::Arc;

use indexmap::IndexMap;
use rubrium_actors::{ChatMessage, scenario::Scenario};
use serde_json::Value as Json;

use crate::summary::{excerpt, inert};

fn list(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

fn text(json: &Json) -> &str {
    json.as_str().unwrap_or_default()
}

fn numbers(json: &Json) -> String {
    list(json).iter().filter_map(Json::as_f64).map(|number| format!("{number:6.2}")).collect()
}

fn quoted(text: &str) -> String {
    text.lines().map(|line| format!("    | {}\n", inert(line))).collect()
}

pub fn show(scenario: &Scenario, prompts: &IndexMap<Arc<str>, Vec<ChatMessage>>, episode: &Json) -> String {
    let mut shown = format!("Task `{}`\n\n", excerpt(text(&episode["task"])));
    for (name, node) in &scenario.nodes {
        let mut body = String::new();
        for turn in prompts.get(name.as_str()).into_iter().flatten() {
            body += &format!("  first prompt, {}:\n{}", excerpt(&turn.role), quoted(&turn.text()));
        }
        let samples = list(&episode["answers"]).iter().chain(list(&episode["proposals"]));
        for (n, sample) in samples.filter(|sample| sample["node"] == *name).enumerate() {
            body += &format!("  sample {}:\n{}", n + 1, quoted(text(&sample["text"])));
        }
        for label in (0..node.ports.outputs.len()).map(|output| scenario.label(name, output)) {
            list(&episode["verdicts"][&label]["rubrics"]).iter().for_each(|graded| body += &verdicts(graded));
            list(&episode["rubrics"][&label]).iter().for_each(|rubric| body += &rejections(rubric));
            for values in [&episode["scores"][&label], &episode["rewards"][&label]["rewards"]] {
                body.extend(values.is_array().then(|| format!("{}  {label}\n", numbers(values))));
            }
        }
        if !body.is_empty() {
            shown += &format!("{name} ({})\n{body}\n", node.role_name);
        }
    }
    shown
}

/// A row for each criterion, and a column for each answer.
fn verdicts(graded: &Json) -> String {
    let row = |(criterion, met): (&Json, &Json)| {
        let weight = criterion["weight"].as_f64().unwrap_or_default();
        format!("{}  {weight:+}: {}\n", numbers(met), excerpt(text(&criterion["text"])))
    };
    list(&graded["criteria"]).iter().zip(list(&graded["met"])).map(row).collect()
}

fn rejections(rubric: &Json) -> String {
    let line =
        |one: &Json| format!("  rejected \"{}\": {}\n", excerpt(text(&one["text"])), excerpt(text(&one["reason"])));
    list(&rubric["rejected"]).iter().map(line).collect()
}
