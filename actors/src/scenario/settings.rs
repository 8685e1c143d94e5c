//! The `[run]`, `[eval]` and `[stores]` tables.

use std::num::{NonZeroU64, NonZeroUsize};

use serde::Deserialize;

use crate::{
    data::{Fields, Pitfalls},
    types::{
        Declared, Draw,
        OptionKind::{Operational, Path, Resumable},
        Sampling, Task, ValidationErrors,
    },
};

/// The tasks may move, since a resumed run and a sweep both know them by their content.
pub(super) const DECLARED: Declared = &[
    ("run.data", Path),
    ("run.data", Operational),
    ("eval.data", Path),
    ("eval.data", Operational),
    ("run.checkpoint_every", Operational),
    ("run.max_dropped", Operational),
    ("run.max_cost", Operational),
    ("run.steps", Resumable),
    ("run.epochs", Resumable),
    ("run.lag", Resumable),
    ("run.stall_after", Resumable),
    ("run.peer_timeout", Resumable),
    ("eval.every", Resumable),
];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    pub data: Option<String>,
    pub fields: Fields,
    /// For held-out tasks too.
    pub pitfalls: Option<Pitfalls>,
    /// Uses only the first tasks of the file.
    pub max_tasks: Option<NonZeroUsize>,
    pub epochs: u64,
    /// Takes exactly this many steps, however many epochs that is.
    pub steps: Option<u64>,
    /// Tasks per step.
    pub batch: NonZeroUsize,
    /// The most episodes in flight.
    pub window: NonZeroUsize,
    /// The most tasks that a step admits in place of declined ones. Twice the batch, if absent.
    pub max_refill: Option<usize>,
    pub seed: u64,
    /// In steps. Every ten minutes, if absent.
    pub checkpoint_every: Option<NonZeroU64>,
    /// The run stops when more than this share of recent episodes were dropped.
    pub max_dropped: f64,
    /// The run checkpoints and stops once its served models have cost this much.
    pub max_cost: Option<f64>,
    /// How many steps may begin before the one in hand commits.
    pub lag: usize,
    /// In seconds. When no node has finished anything for this long, the run says who waits for what.
    pub stall_after: f64,
    /// The most seconds that one rank waits for another.
    pub peer_timeout: f64,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            data: None,
            fields: Fields::default(),
            pitfalls: None,
            max_tasks: None,
            epochs: 1,
            steps: None,
            batch: NonZeroUsize::new(8).expect("not zero"),
            window: NonZeroUsize::new(64).expect("not zero"),
            max_refill: None,
            seed: 0,
            checkpoint_every: None,
            max_dropped: 0.25,
            max_cost: None,
            lag: 0,
            stall_after: 600.0,
            peer_timeout: 3600.0,
        }
    }
}

impl Run {
    pub(super) fn check(&self, errors: &mut ValidationErrors) {
        if !(0.0..=1.0).contains(&self.max_dropped) {
            errors.add("run.max_dropped", "must be a share from 0 to 1");
        }
        for (key, seconds) in [("run.stall_after", self.stall_after), ("run.peer_timeout", self.peer_timeout)] {
            if !(0.01..=1e7).contains(&seconds) {
                errors.add(key, "must be from 0.01 to 10 million seconds");
            }
        }
        if self.lag > 8 {
            errors.add("run.lag", "can be at most 8");
        }
        if self.max_cost.is_some_and(|cost| cost <= 0.0) {
            errors.add("run.max_cost", "must be above 0");
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Eval {
    /// The output whose mean is `eval/score`. Only the nodes that feed it fire.
    pub score: String,
    /// More nodes to fire, for the figures that they measure.
    #[serde(default)]
    pub also: Vec<String>,
    pub data: Option<String>,
    /// Those of `[run]`, if absent.
    pub fields: Option<Fields>,
    /// Holds out this share of `run.data`.
    pub split: Option<f64>,
    pub max_tasks: Option<NonZeroUsize>,
    /// In steps. There is always an evaluation before the first step and after the last.
    pub every: Option<NonZeroU64>,
    /// Answers per task.
    #[serde(default = "one")]
    pub n: NonZeroUsize,
    #[serde(default)]
    pub sampling: Sampling,
}

fn one() -> NonZeroUsize {
    NonZeroUsize::MIN
}

impl Eval {
    pub(super) fn check(&self, errors: &mut ValidationErrors) {
        if self.data.is_some() && self.split.is_some() {
            errors.add("eval", "has both `data` and `split`; remove one");
        }
        if self.fields.is_some() && self.split.is_some() {
            errors.add("eval.fields", "has no effect with `split`, whose tasks are read by `run.fields`");
        }
        if self.split.is_some_and(|share| share <= 0.0 || share >= 1.0) {
            errors.add("eval.split", "must be a share between 0 and 1");
        }
        let problems = self.sampling.problems().into_iter().chain(Draw::problem(self.n.get()));
        problems.for_each(|problem| errors.add("eval", problem));
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Store {
    /// The most criteria, or tasks, that one pool holds.
    pub capacity: NonZeroUsize,
    #[serde(default)]
    pub scope: Scope,
    /// Nothing is added that is at least this similar to what is there.
    pub similarity: Option<f64>,
}

/// Which tasks share a pool.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    #[default]
    Task,
    /// Those with the same value of this tag.
    Tag(String),
    Run,
}

impl Scope {
    /// Names a task's pool.
    pub fn key<'a>(&self, task: &'a Task) -> Option<&'a str> {
        match self {
            Self::Task => Some(&task.id),
            Self::Tag(name) => task.tags.iter().find_map(|tag| tag.strip_prefix(name)?.strip_prefix(':')),
            Self::Run => Some(""),
        }
    }
}
