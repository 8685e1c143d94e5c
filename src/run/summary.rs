//! What a run ends by printing: held-out scores and answers before and after, and the criteria that it found.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::Result;
use indexmap::IndexSet;
use rubrium_actors::{
    checkpoint::State,
    run_folder::{MODEL, Reader, data_file},
    scenario::Scenario,
};

use crate::{run::results, terminal::excerpt};

const ANSWERS_SHOWN: usize = 4;
const CRITERIA_SHOWN: usize = 8;

pub fn summarise(scenario: &Scenario, folder: &Path, state: &State, warnings: Vec<String>) -> Result<String> {
    let run = Reader::open(folder)?;
    let mut lines = scores(run)?;
    if let Some(results) = results::record(scenario, folder)? {
        lines.extend((state.step == 0 || results.figures.len() > 1).then(|| results::table(&results)));
    }
    lines.extend(answers(run, state.step)?);
    lines.extend(criteria(state));
    let written: IndexSet<&String> = scenario.nodes.values().filter_map(|node| node.ports.writes.as_ref()).collect();
    for file in written.into_iter().map(|file| folder.join(data_file(file))) {
        lines.push(format!("{} has {} rows.", file.display(), BufReader::new(File::open(&file)?).lines().count()));
    }
    lines.extend(warnings);
    lines.push(format!("The run is in {}.", folder.display()));
    if folder.join(MODEL).is_dir() {
        lines.push(format!("The trained model is in {}.", folder.join(MODEL).display()));
    }
    Ok(lines.join("\n") + "\n")
}

fn scores(run: Reader) -> Result<Vec<String>> {
    let mut scored = Vec::new();
    run.for_each_step(|step| scored.extend(step.metrics.get("eval/score").map(|&score| (step.number, score))))?;
    let [(_, before), .., (steps, after)] = scored[..] else { return Ok(Vec::new()) };
    Ok(vec![format!("Held-out score: {before:.3} before, {after:.3} after {steps} steps ({:+.3})\n", after - before)])
}

fn answers(run: Reader, last_step: u64) -> Result<Vec<String>> {
    let mut episodes = Vec::new();
    run.for_each_episode(true, |episode, _| {
        if episode.slot < ANSWERS_SHOWN && [0, last_step].contains(&episode.step) {
            episodes.push(episode);
        }
    })?;
    episodes.sort_by_key(|episode| episode.slot);
    let mut lines = Vec::new();
    for visits in episodes.chunk_by(|a, b| a.slot == b.slot) {
        lines.push(excerpt(&visits[0].question));
        for visit in visits {
            let score = visit.score.as_ref().and_then(|scores| scores.first()).filter(|score| !score.is_nan());
            if let (Some(answer), Some(score)) = (visit.answers.first(), score) {
                let when = match visit.step {
                    _ if last_step == 0 => "",
                    0 => "before ",
                    _ => "after  ",
                };
                lines.push(format!("  {when}{score:5.2}  {}", excerpt(&answer.sample.text)));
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
