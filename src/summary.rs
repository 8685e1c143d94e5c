//! What a run ends by printing: held-out scores and answers before and after, and the criteria that it found.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::Result;
use indexmap::IndexSet;
use rubrium_actors::{checkpoint::State, scenario::Scenario};
use serde_json::Value as Json;

use crate::results::Results;

const ANSWERS_SHOWN: u64 = 4;
const CRITERIA_SHOWN: usize = 8;
const CHARACTERS_SHOWN: usize = 200;

pub fn summarise(scenario: &Scenario, folder: &Path, state: &State, warnings: Vec<String>) -> Result<String> {
    let mut lines = scores(folder)?;
    if let Some(results) = Results::read(scenario, folder)? {
        results.write(folder)?;
        lines.extend((state.step == 0 || results.figure_count() > 1).then(|| results.table()));
    }
    lines.extend(answers(folder, state.step)?);
    lines.extend(criteria(state));
    let written: IndexSet<&String> = scenario.nodes.values().filter_map(|node| node.ports.writes.as_ref()).collect();
    for file in written.into_iter().map(|file| folder.join("data").join(file)) {
        lines.push(format!("{} has {} rows.", file.display(), BufReader::new(File::open(&file)?).lines().count()));
    }
    lines.extend(warnings);
    lines.push(format!("The run is in {}.", folder.display()));
    if folder.join("model").is_dir() {
        lines.push(format!("The trained model is in {}.", folder.join("model").display()));
    }
    Ok(lines.join("\n") + "\n")
}

pub fn records(path: &Path, keep: impl Fn(&Json) -> bool) -> Result<Vec<Json>> {
    let records = BufReader::new(File::open(path)?).lines().map(|line| Ok(serde_json::from_str(&line?)?));
    records.filter(|record| record.as_ref().map_or(true, &keep)).collect()
}

/// With no control characters left to act on the terminal.
pub fn inert(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// One short line.
pub fn excerpt(text: &str) -> String {
    let mut shown = inert(&text.trim().chars().take(CHARACTERS_SHOWN).collect::<String>());
    shown.extend(text.trim().chars().nth(CHARACTERS_SHOWN).map(|_| '…'));
    shown
}

fn scores(folder: &Path) -> Result<Vec<String>> {
    let scored = records(&folder.join("metrics.jsonl"), |metrics| metrics["eval/score"].is_number())?;
    let score = |metrics: &Json| metrics["eval/score"].as_f64().unwrap_or_default();
    Ok(match scored.as_slice() {
        [] | [_] => Vec::new(),
        [first, .., last] => {
            let (before, after) = (score(first), score(last));
            vec![format!(
                "Held-out score: {before:.3} before, {after:.3} after {} steps ({:+.3})\n",
                last["step"],
                after - before
            )]
        }
    })
}

fn answers(folder: &Path, last_step: u64) -> Result<Vec<String>> {
    let is_shown = |episode: &Json| {
        episode["slot"].as_u64() < Some(ANSWERS_SHOWN) && (episode["step"] == 0 || episode["step"] == last_step)
    };
    let mut episodes = records(&folder.join("eval.jsonl"), is_shown)?;
    episodes.sort_by_key(|episode| episode["slot"].as_u64());
    let mut lines = Vec::new();
    for visits in episodes.chunk_by(|a, b| a["slot"] == b["slot"]) {
        lines.push(excerpt(visits[0]["question"].as_str().unwrap_or_default()));
        for visit in visits {
            if let (Some(text), Some(score)) = (visit["answers"][0]["text"].as_str(), visit["score"][0].as_f64()) {
                let when = if last_step == 0 {
                    ""
                } else if visit["step"] == 0 {
                    "before "
                } else {
                    "after  "
                };
                lines.push(format!("  {when}{score:5.2}  {}", excerpt(text)));
            }
        }
        lines.push(String::new());
    }
    Ok(lines)
}

fn criteria(state: &State) -> Vec<String> {
    let mut pools: HashMap<(&str, &str), usize> = HashMap::new();
    for criterion in state.stores.values().flat_map(|pools| pools.values()).flat_map(|pool| &pool.0) {
        *pools.entry((&criterion.text, if criterion.weight < 0.0 { "fault" } else { "merit" })).or_default() += 1;
    }
    if pools.is_empty() {
        return Vec::new();
    }
    let mut commonest: Vec<_> = pools.into_iter().collect();
    commonest.sort_by_key(|&(criterion, count)| (std::cmp::Reverse(count), criterion));
    let title = format!(
        "Criteria discovered: {} are in the pools. The commonest, with how many tasks hold each:",
        commonest.len()
    );
    let rows = commonest
        .iter()
        .take(CRITERIA_SHOWN)
        .map(|((text, sort), count)| format!("  {count:4}  {sort}  {}", excerpt(text)));
    [title].into_iter().chain(rows).chain([String::new()]).collect()
}
