//! An episode's line in the logs: enough to recompute every reward.

use std::{ops::Not, sync::Arc};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::types::{Figure, NestedTask, Numbers, PoolChange, Rubric, Sample, Verdicts};

/// Each value goes by its output: `NODE`, or `NODE.PORT` where the node has several.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EpisodeRecord {
    pub step: u64,
    pub slot: usize,
    pub task: String,
    pub question: String,
    /// Those of the task's row that a formula reads.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub fields: IndexMap<String, Json>,
    /// If a formula reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
    pub answers: Vec<SampleRecord>,
    pub proposals: Vec<SampleRecord>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub rubrics: IndexMap<String, Arc<[Rubric]>>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub verdicts: IndexMap<String, Arc<Verdicts>>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub scores: IndexMap<String, Numbers>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub rewards: IndexMap<String, RewardRecord>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub json: IndexMap<String, Arc<Json>>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub tasks: IndexMap<String, Vec<NestedTask>>,
    /// The episodes of those tasks. Each one's `task` is this one's, with its node and its number: `ID/NODE/N`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nested: Vec<EpisodeRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<Dropped>,
    /// Whether a learner asked for another task in its place.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub declined: bool,
    /// Of each held-out answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<Numbers>,
    /// A held-out episode's part in each figure of the evaluation.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub figures: IndexMap<String, Figure>,
    /// By learner, then by its input.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub advantages: IndexMap<String, IndexMap<String, Numbers>>,
    /// By node.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub pool_changes: IndexMap<String, PoolChange>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SampleRecord {
    #[serde(flatten)]
    pub sample: Sample,
    pub node: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RewardRecord {
    pub rewards: Numbers,
    /// The named parts of each reward.
    pub terms: IndexMap<String, Numbers>,
}

/// Why an episode changed nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct Dropped {
    pub cause: String,
    pub detail: String,
    pub node: String,
}
