//! The `[run]`, `[eval]` and `[stores]` tables.

use std::num::{NonZeroU64, NonZeroUsize};

use serde::Deserialize;

use crate::{
    data::{Fields, Pitfalls},
    types::{
        Declared, Draw,
        OptionKind::{Operational, Path, Resumable},
        Sampling, Task, ValidationErrors, suggestion,
    },
};

/// The tasks may move, since a resumed run and a sweep both know them by their content.
pub(super) const DECLARED: Declared = &[
    ("run.data", Path),
    ("run.data", Operational),
    ("eval.data", Path),
    ("eval.data", Operational),
    ("run.checkpoint_every", Operational),
    ("run.keep_checkpoints", Operational),
    ("run.stop_on_hacking", Operational),
    ("run.wandb", Operational),
    ("eval.best", Operational),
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
    /// How many of the latest are kept.
    pub keep_checkpoints: NonZeroUsize,
    /// The run checkpoints and stops at a sign of reward hacking.
    pub stop_on_hacking: bool,
    /// The Weights & Biases project to log to: `PROJECT` or `ENTITY/PROJECT`.
    pub wandb: Option<String>,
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
            keep_checkpoints: NonZeroUsize::new(2).expect("not zero"),
            stop_on_hacking: false,
            wandb: None,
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
        let is_name = |name: &str| !name.trim().is_empty() && !name.contains(['\\', '#', '?', '%', ':', '/']);
        if self.wandb.as_ref().is_some_and(|project| !project.splitn(2, '/').all(is_name)) {
            errors.add("run.wandb", "must be a project's name, or ENTITY/PROJECT");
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
    #[serde(default)]
    pub best: Best,
}

/// The metric that picks the best of the evaluated steps. It is written with `-` before it if lower is better.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub struct Best {
    pub metric: String,
    pub is_lowest: bool,
}

impl From<String> for Best {
    fn from(text: String) -> Self {
        Self { metric: text.strip_prefix('-').unwrap_or(&text).into(), is_lowest: text.starts_with('-') }
    }
}

impl Default for Best {
    fn default() -> Self {
        String::from("eval/score").into()
    }
}

impl Best {
    pub fn prefers(&self, value: f64, to: f64) -> bool {
        if self.is_lowest { value < to } else { value > to }
    }

    /// The error for a metric that is not among those `known`.
    pub fn unknown<'a>(&self, known: impl Iterator<Item = &'a str>) -> String {
        let known = Vec::from_iter(known);
        format!("eval.best: the run has no metric `{}`; {}", self.metric, suggestion(&self.metric, known.iter()))
    }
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
