//! An episode's line in the run folder. It borrows what the nodes sent, since copying it would cost more than writing it.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value as Json;

use super::visit::Visit;
use crate::{
    scenario::Scenario,
    types::{Figure, Sample, Skip, Value},
};

#[derive(Default, Serialize)]
pub(super) struct Record<'a> {
    step: u64,
    slot: usize,
    task: &'a str,
    question: String,
    /// Those of the task's row that a formula reads.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    fields: IndexMap<&'a str, &'a Json>,
    /// If a formula reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    progress: Option<f64>,
    answers: Vec<Sent<'a, Sample>>,
    proposals: Vec<Sent<'a, Sample>>,
    /// Every other value, by its kind and then by its output.
    #[serde(flatten)]
    values: IndexMap<String, IndexMap<String, &'a Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dropped: Option<Sent<'a, Skip>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub declined: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<Vec<f64>>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub figures: IndexMap<String, Figure>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub advantages: IndexMap<&'a str, &'a IndexMap<String, Vec<f64>>>,
}

#[derive(Serialize)]
struct Sent<'a, T> {
    #[serde(flatten)]
    sent: &'a T,
    node: &'a str,
}

impl<'a> Record<'a> {
    pub fn of(visit: &'a Visit, scenario: &Scenario) -> Self {
        let Visit { task, step, slot, .. } = visit;
        let dropped = visit.dropped().map(|(node, sent)| Sent { sent, node });
        let mut record =
            Self { step: *step, slot: *slot, task: &task.id, question: task.question(), dropped, ..Self::default() };
        for read in visit.nodes().flat_map(|node| &scenario.nodes[node].ports.reads) {
            record.keep(read, visit);
        }
        for (node, output, value) in visit.outputs() {
            let Value::Samples(samples) = value else {
                record.values.entry(value.kind().to_string()).or_default().insert(scenario.label(node, output), value);
                continue;
            };
            for sent in samples.iter() {
                if sent.is_answer { &mut record.answers } else { &mut record.proposals }.push(Sent { sent, node });
            }
        }
        record
    }

    fn keep(&mut self, read: &str, visit: &'a Visit) {
        if read == "progress" {
            self.progress = Some(visit.progress);
        }
        let fields = visit.task.fields.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value));
        self.fields.extend(fields.filter(|(key, _)| read == "task" || read.strip_prefix("task.") == Some(*key)));
    }
}
