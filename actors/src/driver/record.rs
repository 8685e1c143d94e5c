//! Makes a finished episode's record.

use indexmap::IndexMap;

use super::visit::Visit;
use crate::{
    run_folder::{Dropped, EpisodeRecord, RewardRecord, SampleRecord},
    scenario::{Scenario, Source},
    types::{NestedTask, Numbers, Value},
};

/// What its nodes sent. Its evaluation or its commit adds the rest.
pub(super) fn of(visit: &Visit, scenario: &Scenario) -> EpisodeRecord {
    let Visit { task, step, slot, .. } = visit;
    let dropped = visit.dropped().map(|(node, skip)| Dropped {
        cause: skip.cause.into(),
        detail: skip.detail.clone(),
        node: node.into(),
    });
    let mut record = EpisodeRecord {
        step: *step,
        slot: *slot,
        task: task.id.clone(),
        question: task.question(),
        dropped,
        nested: visit.nested.iter().map(|nested| of(nested, scenario)).collect(),
        ..EpisodeRecord::default()
    };
    for read in visit.nodes().flat_map(|node| &scenario.nodes[node].ports.reads) {
        if read == "progress" {
            record.progress = Some(visit.progress);
        }
        let is_read = |key: &str| read == "task" || read.strip_prefix("task.") == Some(key);
        let fields = task.fields.as_object().into_iter().flatten().filter(|(key, _)| is_read(key));
        record.fields.extend(fields.map(|(key, value)| (key.clone(), value.clone())));
    }
    for (node, output, value) in visit.outputs() {
        let label = scenario.label(node, output);
        match value {
            Value::Samples(samples) => {
                // A conversation's other speakers go by their ports. The first one's turns have all that they said.
                let ports = &scenario.nodes[node].ports;
                let is_other = ports.has_main_output && output > 0;
                let reads = |source: &Source| source.node == node && source.output == output;
                if is_other && !scenario.nodes.values().any(|reader| reader.inputs.values().any(reads)) {
                    continue;
                }
                let node = if is_other { &label } else { node };
                for sample in samples.iter() {
                    let sent = if sample.is_answer { &mut record.answers } else { &mut record.proposals };
                    sent.push(SampleRecord { sample: sample.clone(), node: node.into() });
                }
            }
            Value::Rubrics(rubrics) => _ = record.rubrics.insert(label, rubrics.clone()),
            Value::Verdicts(verdicts) => _ = record.verdicts.insert(label, verdicts.clone()),
            Value::Scores(scores) => _ = record.scores.insert(label, Numbers(scores.to_vec())),
            Value::Rewards(group) => {
                let (rewards, terms) = (Numbers(group.rewards.clone()), by_name(&group.terms));
                record.rewards.insert(label, RewardRecord { rewards, terms });
            }
            Value::Json(json) => _ = record.json.insert(label, json.clone()),
            Value::Tasks(tasks) => {
                let sent = tasks.iter().map(|one| NestedTask { episode: None, ..one.clone() });
                record.tasks.insert(label, sent.collect());
            }
            // It is in the nested episodes' own records.
            Value::Each(_) => {}
        }
    }
    record
}

/// A learner lists those of a nested input's tasks one after another. Each goes to its own episode's record.
pub(super) fn add_advantages(
    record: &mut EpisodeRecord,
    scenario: &Scenario,
    learner: &str,
    all: &IndexMap<String, Vec<f64>>,
) {
    record.advantages.entry(learner.into()).or_default();
    for (port, advantages) in all {
        let add = |record: &mut EpisodeRecord, own: Vec<f64>| {
            _ = record.advantages.entry(learner.into()).or_default().insert(port.clone(), Numbers(own))
        };
        let source =
            scenario.nodes[learner].inputs.get(port).filter(|source| scenario.nodes[&source.node].within.is_some());
        let Some(source) = source else {
            add(record, advantages.clone());
            continue;
        };
        let (label, mut left) = (scenario.label(&source.node, source.output), advantages.iter().copied());
        for nested in &mut record.nested {
            let Some(count) = nested.rewards.get(&label).map(|group| group.rewards.len()) else { continue };
            add(nested, left.by_ref().take(count).collect());
        }
    }
}

fn by_name(lists: &IndexMap<String, Vec<f64>>) -> IndexMap<String, Numbers> {
    lists.iter().map(|(name, list)| (name.clone(), Numbers(list.clone()))).collect()
}
