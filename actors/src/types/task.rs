//! Tasks, and visits to them.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::types::{Bank, Budget, ChatMessage, Criterion, Pool, Question, Sample};

#[derive(Clone, Debug, Default)]
pub struct Task {
    pub id: String,
    /// The file and line that it came from.
    pub place: String,
    pub messages: Vec<ChatMessage>,
    pub rubric: Vec<Criterion>,
    /// What results are broken down by, such as `subset:Hard_set`.
    pub tags: Vec<String>,
    /// An answer that came with it: a completion to imitate, or a reference.
    pub completion: Option<String>,
    /// The final answer that a check can compare with.
    pub ground_truth: Option<String>,
    /// Two answers, the preferred one first.
    pub preference: Option<[String; 2]>,
    /// The row as the file had it.
    pub fields: serde_json::Value,
    /// The names of a spreadsheet's columns, since `fields` has no empty cells.
    pub columns: Arc<[String]>,
    /// The fields that the scenario names as its `completion` and `ground_truth`.
    pub references: Vec<String>,
}

impl Task {
    /// The conversation as one text, for prompts that talk about it.
    pub fn question(&self) -> String {
        match self.messages.as_slice() {
            [only] => only.text(),
            turns => {
                turns.iter().map(|turn| format!("{}: {}", turn.role, turn.text())).collect::<Vec<_>>().join("\n\n")
            }
        }
    }
}

/// One visit to one task.
#[derive(Debug)]
pub struct Episode {
    pub task: Arc<Task>,
    /// Counts from 1. A held-out episode has the number of the step before it.
    pub step: u64,
    /// Its place within the step.
    pub slot: usize,
    /// If it is nested, its place among its node's tasks. Its step, slot and stores are its parent's.
    pub nested: Option<usize>,
    /// The share of the run that was done when its step began.
    pub progress: f64,
    pub held_out: bool,
    pub run_seed: u64,
    /// The task's pool in each store, as last committed.
    pub pools: IndexMap<String, Pool>,
    /// Likewise, the tasks in each store.
    pub banks: IndexMap<String, Bank>,
    pub budget: Budget,
    pub span: tracing::Span,
    /// Present where another trainer wrote the answers.
    pub given: Option<Given>,
}

#[derive(Clone, Debug)]
pub struct Given {
    pub samples: Arc<[Sample]>,
    /// If not, the rest of the group is scored apart. No criterion is then proposed from them, or left out for failing to
    /// tell them apart.
    pub is_whole_group: bool,
}

impl Episode {
    /// A visit that is part of no run, and so is never trained on.
    pub fn outside_run(task: Arc<Task>, slot: usize, run_seed: u64) -> Self {
        let (pools, budget, span) = (IndexMap::new(), Budget::default(), tracing::Span::none());
        let (banks, given) = (IndexMap::new(), None);
        Self {
            task,
            step: 0,
            slot,
            nested: None,
            progress: 0.0,
            held_out: true,
            run_seed,
            pools,
            banks,
            budget,
            span,
            given,
        }
    }

    /// Whether its answers are all that will be compared with each other.
    pub fn has_whole_group(&self) -> bool {
        self.given.as_ref().is_none_or(|given| given.is_whole_group)
    }

    /// The episode of the `n`th task that `node` sends. That task has this one's rubric, tags and fields.
    pub(crate) fn nest(&self, node: &str, n: usize, Question { question, ground_truth }: Question) -> Self {
        let (id, messages) = (format!("{}/{node}/{n}", self.task.id), vec![ChatMessage::new("user", question)]);
        let task = Task { id, messages, ground_truth, completion: None, preference: None, ..Task::clone(&self.task) };
        let (pools, banks, budget) = (self.pools.clone(), self.banks.clone(), self.budget.clone());
        Self {
            task: task.into(),
            nested: Some(n),
            pools,
            banks,
            budget,
            span: tracing::Span::none(),
            given: None,
            ..*self
        }
    }

    /// A seed for one use by one node. Held-out episodes get the same at every step, so their scores compare.
    pub fn seed(&self, node: &str, call: u32) -> u64 {
        let step = if self.held_out { 0 } else { self.step };
        let nested = self.nested.map_or(String::new(), |n| format!(".{n}"));
        xxhash_rust::xxh3::xxh3_64_with_seed(
            format!("{step}/{}{nested}/{node}/{call}", self.slot).as_bytes(),
            self.run_seed,
        )
    }
}
