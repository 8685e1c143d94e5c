//! `rubrium table`: a run's logs as flat rows, a line of JSON for each.

use std::{
    io::{self, BufWriter, ErrorKind, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use rubrium_actors::{
    Registry,
    run_folder::{EpisodeRecord, PHASES, Reader, SCENARIO},
    scenario::{Resolved, Scenario, Source},
};
use serde_json::{Value as Json, json};

#[derive(clap::Args)]
pub struct Args {
    /// A run's folder, or a phase's
    run: PathBuf,
    #[arg(value_enum)]
    table: Table,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Table {
    /// A row for each step
    Metrics,
    /// A row for each answer or proposal, with its rewards
    Samples,
    /// A row for each criterion and answer
    Verdicts,
}

pub fn run(Args { run, table }: Args, registry: &Registry) -> Result<String> {
    ensure!(!run.join(PHASES).exists(), "{} has phases; name the folder of one", run.display());
    ensure!(run.join(SCENARIO).exists(), "{} is not a run's folder", run.display());
    let wiring = || {
        anyhow::Ok(Scenario::check(Resolved::load(&run.join(SCENARIO).to_string_lossy(), &[], registry)?, registry)?)
    };
    let scenario = (table == Table::Samples).then(wiring).transpose()?;
    let (reader, mut out, mut written) = (Reader::open(&run)?, BufWriter::new(io::stdout().lock()), Ok(()));
    let mut write = |row: Json| {
        if written.is_ok() {
            written = writeln!(out, "{row}");
        }
    };
    if table == Table::Metrics {
        reader.for_each_step(|step| write(joined(json!(step.metrics), json!({ "step": step.number }))))?;
    }
    for held_out in [false, true].into_iter().filter(|_| table != Table::Metrics) {
        reader.for_each_episode(held_out, |outer, _| {
            for record in [&outer].into_iter().chain(&outer.nested) {
                let EpisodeRecord { step, slot, task, .. } = record;
                let episode = json!({ "step": step, "slot": slot, "task": task, "held_out": held_out });
                let rows = scenario.as_ref().map_or_else(|| verdicts(record), |scenario| samples(record, scenario));
                rows.into_iter().for_each(|row| write(joined(episode.clone(), row)));
            }
        })?;
    }
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(String::new()),
    }
}

fn joined(mut row: Json, more: Json) -> Json {
    if let (Some(row), Json::Object(more)) = (row.as_object_mut(), more) {
        row.extend(more);
    }
    row
}

/// A reward is under its node's name, and its terms under `NODE/TERM`.
fn samples(record: &EpisodeRecord, scenario: &Scenario) -> Vec<Json> {
    let by_node =
        [&record.answers, &record.proposals].into_iter().flat_map(|all| all.chunk_by(|a, b| a.node == b.node));
    let mut rows = Vec::new();
    for (index, one) in by_node.flat_map(|own| own.iter().enumerate()) {
        let mut row = json!({
            "question": record.question, "node": one.node, "index": index, "text": one.sample.text,
            "thinking": one.sample.thinking, "tokens": json!(one.sample)["tokens"], "truncated": one.sample.truncated,
        });
        for (node, given) in record.rewards.iter().filter(|(node, _)| scenario.nodes.contains_key(*node)) {
            if scenario.sampler(&Source { node: node.clone(), output: 0 }) == Some(&one.node) {
                row[node] = json!(given.rewards.get(index));
                given.terms.iter().for_each(|(term, values)| row[format!("{node}/{term}")] = json!(values.get(index)));
            }
        }
        let is_scored = record.answers.last().is_some_and(|last| last.node == one.node);
        if let Some(scores) = record.score.as_ref().filter(|_| is_scored) {
            row["score"] = json!(scores.get(index));
        }
        rows.push(row);
    }
    rows
}

fn verdicts(record: &EpisodeRecord) -> Vec<Json> {
    let mut rows = Vec::new();
    for (node, verdicts) in &record.verdicts {
        for (rubric, graded) in verdicts.rubrics.iter().enumerate() {
            for (n, (criterion, met)) in graded.rubric.criteria.iter().zip(&graded.met).enumerate() {
                rows.extend(met.iter().enumerate().map(|(answer, met)| {
                    json!({
                        "node": node, "rubric": rubric, "criterion": criterion.text, "weight": criterion.weight,
                        "index": if verdicts.paired { rubric } else { answer }, "met": met,
                        "p": graded.p.get(n).and_then(|all| all.get(answer)),
                        "reason": graded.reasons.get(n).and_then(|all| all.get(answer)),
                    })
                }));
            }
        }
    }
    rows
}
