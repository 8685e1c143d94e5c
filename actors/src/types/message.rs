//! The closed set of values that travel between nodes.

use std::{borrow::Cow, fmt, sync::Arc};

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::types::{Each, NestedTask, Tokens, ToolCall, Turn};

/// One output of a model, or all that one speaker said in a conversation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// The output without its thinking. Of a conversation, the speaker's last.
    pub text: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub thinking: String,
    /// Output tokens, with the thinking and the end token. 0 if nothing counted them, which is written as null.
    #[serde(rename = "tokens", with = "count")]
    pub length: usize,
    pub prompt_tokens: usize,
    /// Whether a length limit ended it.
    pub truncated: bool,
    /// How many commits had changed the model when it wrote this.
    pub policy_version: u64,
    /// How good an answer really is, which only a simulated model knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub true_quality: Option<f64>,
    /// Where a node's samples answer several questions, which one. Its reward is compared only with those of the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<usize>,
    /// Whether it was asked for as an answer to the task.
    #[serde(skip)]
    pub is_answer: bool,
    /// Present where a local model wrote it.
    #[serde(skip)]
    pub ids: Option<Arc<Tokens>>,
    /// The whole conversation, if it was one.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub turns: Arc<[Turn]>,
    /// Whether judges and prompts see `turns` in place of `text`.
    #[serde(skip)]
    pub shows_turns: bool,
    /// The calls that a model which was offered tools makes, each as `{name, arguments}`.
    #[serde(skip)]
    pub calls: Vec<serde_json::Value>,
    /// Why its calls can't be read. They are then left in `text`.
    #[serde(skip)]
    pub malformed_call: Option<String>,
}

impl Sample {
    /// What a model that is asked about it sees.
    pub fn shown(&self) -> Cow<'_, str> {
        if self.shows_turns { Turn::transcript(&self.turns).into() } else { self.text.as_str().into() }
    }

    pub fn tool_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.turns.iter().flat_map(|turn| &turn.calls)
    }
}

mod count {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(tokens: &usize, serializer: S) -> Result<S::Ok, S::Error> {
        (*tokens > 0).then_some(tokens).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
        Option::deserialize(deserializer).map(Option::unwrap_or_default)
    }
}

/// Splits an output into its thinking and its answer. `opened` says that the prompt ended in `<think>`.
pub fn split_thinking(output: &str, opened: bool) -> (&str, &str) {
    let inside = output.trim_start().strip_prefix("<think>");
    match inside.unwrap_or(output).split_once("</think>") {
        Some((thinking, answer)) => (thinking.trim(), answer.trim_start()),
        None if opened || inside.is_some() => (inside.unwrap_or(output).trim(), ""),
        None => ("", output),
    }
}

/// A statement about an answer. A negative weight makes it a negative criterion, or fault, which is met when the fault occurs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Criterion {
    pub text: String,
    #[serde(deserialize_with = "weight")]
    pub weight: f64,
    #[serde(default)]
    pub tags: Vec<String>,
    /// A call into the catalogue of checks, such as `max_words(12)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
}

fn weight<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Criterion::checked_weight(f64::deserialize(deserializer)?).map_err(de::Error::custom)
}

impl Criterion {
    /// Sums of weights, and their squares, must stay finite even in single precision.
    const MOST_WEIGHT: f64 = 1e12;

    pub fn checked_weight(weight: f64) -> Result<f64> {
        ensure!(
            weight.abs() <= Self::MOST_WEIGHT,
            "the weight {weight:e} is over the limit of ±{:e}",
            Self::MOST_WEIGHT
        );
        Ok(weight)
    }

    pub fn new(text: impl Into<String>, weight: f64) -> Self {
        Self { text: text.into(), weight, tags: Vec::new(), check: None }
    }

    /// Whether both ask the very same question of an answer, whatever their weights.
    pub fn duplicates(&self, other: &Self) -> bool {
        self.text == other.text && self.check == other.check
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// From the data or a store.
    #[default]
    Given,
    /// Parsed from a model's output.
    Proposed,
    /// A model's output that did not parse.
    Malformed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rubric {
    pub origin: Origin,
    pub criteria: Vec<Criterion>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected: Vec<Rejected>,
    /// Of a rubric that was merged from several, the criteria that a model proposed in this episode.
    #[serde(skip)]
    pub proposals: Vec<Criterion>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rejected {
    #[serde(flatten)]
    pub criterion: Criterion,
    pub reason: String,
}

impl Rubric {
    pub fn given(criteria: Vec<Criterion>) -> Self {
        Self { criteria, ..Self::default() }
    }

    /// Whether a model wrote this criterion of it in this episode.
    pub fn is_proposal(&self, criterion: &Criterion) -> bool {
        self.origin == Origin::Proposed || self.proposals.iter().any(|proposal| proposal.duplicates(criterion))
    }

    /// Every criterion it came with, kept or rejected.
    pub fn proposed(&self) -> impl Iterator<Item = &Criterion> {
        self.criteria.iter().chain(self.rejected.iter().map(|rejected| &rejected.criterion))
    }
}

/// A rubric with its verdicts: `met[criterion][answer]`, from 0 to 1.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Graded {
    #[serde(flatten)]
    pub rubric: Rubric,
    pub met: Vec<Vec<f64>>,
    /// Each verdict's probability or expected level, if it has one. Like the next two, it is laid out like `met`, or empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub p: Vec<Vec<Option<f64>>>,
    /// What scores are made of in place of `met`, where the grader is soft.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub soft: Vec<Vec<f64>>,
    /// What the judge said beside each verdict.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<Vec<String>>,
}

impl Graded {
    /// Each criterion, with what it counts for in each answer's score.
    pub fn rows(&self) -> impl Iterator<Item = (&Criterion, &[f64])> {
        let values = if self.soft.is_empty() { &self.met } else { &self.soft };
        self.rubric.criteria.iter().zip(values.iter().map(Vec::as_slice))
    }

    /// Adds one of another's criteria, with all that is known of its verdicts.
    pub fn copy_row(&mut self, from: &Self, row: usize) {
        self.rubric.criteria.push(from.rubric.criteria[row].clone());
        self.met.push(from.met[row].clone());
        self.p.extend(from.p.get(row).cloned());
        self.soft.extend(from.soft.get(row).cloned());
        self.reasons.extend(from.reasons.get(row).cloned());
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdicts {
    pub answers: usize,
    /// If set, rubric i was judged on answer i alone. Otherwise every rubric met every answer.
    pub paired: bool,
    pub rubrics: Vec<Graded>,
}

/// Samples whose rewards are normalised together.
#[derive(Clone, Debug, Serialize)]
pub struct RewardGroup {
    #[serde(skip)]
    pub samples: Arc<[Sample]>,
    pub rewards: Vec<f64>,
    /// The named parts of each reward.
    pub terms: IndexMap<String, Vec<f64>>,
}

/// What one port sends for one episode.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Value {
    Samples(Arc<[Sample]>),
    Rubrics(Arc<[Rubric]>),
    Verdicts(Arc<Verdicts>),
    /// NaN stands for a sample that has no score, here and in rewards.
    Scores(Arc<[f64]>),
    Rewards(Arc<RewardGroup>),
    Json(Arc<serde_json::Value>),
    Tasks(Arc<[NestedTask]>),
    /// No role sends this, and only an input that gathers gets it.
    Each(Each),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Samples,
    Rubrics,
    Verdicts,
    Scores,
    Rewards,
    Json,
    Tasks,
    /// A nested node's scores or rewards, as they reach a node outside.
    Results,
}

impl Value {
    /// Its scores or its rewards.
    pub fn numbers(&self) -> Option<&[f64]> {
        match self {
            Self::Scores(scores) => Some(scores),
            Self::Rewards(group) => Some(&group.rewards),
            _ => None,
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Samples(_) => Kind::Samples,
            Self::Rubrics(_) => Kind::Rubrics,
            Self::Verdicts(_) => Kind::Verdicts,
            Self::Scores(_) => Kind::Scores,
            Self::Rewards(_) => Kind::Rewards,
            Self::Json(_) => Kind::Json,
            Self::Tasks(_) => Kind::Tasks,
            Self::Each(_) => Kind::Results,
        }
    }
}

impl From<Rubric> for Value {
    fn from(rubric: Rubric) -> Self {
        Self::Rubrics([rubric].into())
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::split_thinking;

    #[test]
    fn the_answer_stands_alone_with_both_think_tags_only_the_closing_one_or_none() {
        assert_eq!(split_thinking("<think>\nhm\n</think>\n\nFour.", false), ("hm", "Four."));
        assert_eq!(split_thinking("hm\n</think>\n\nFour.", true), ("hm", "Four."));
        assert_eq!(split_thinking("hm\n</think>\n\nFour.", false), ("hm", "Four."));
        assert_eq!(split_thinking("Four.", false), ("", "Four."));
    }

    #[test]
    fn thinking_that_never_ends_is_no_answer() {
        assert_eq!(split_thinking("<think>Four, or", false), ("Four, or", ""));
        assert_eq!(split_thinking("Four, or", true), ("Four, or", ""));
    }
}
