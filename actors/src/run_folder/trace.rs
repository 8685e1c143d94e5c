//! An event of the run's timeline, in Chrome's trace format.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TraceEvent<'a> {
    pub name: Cow<'a, str>,
    /// `episode`, `firing`, `model` or `commit`.
    pub cat: Cow<'a, str>,
    /// `X` for a span, and `M` for a process's label.
    pub ph: Cow<'a, str>,
    /// In microseconds on the run's clock.
    pub ts: u64,
    pub dur: u64,
    pub pid: usize,
    pub tid: usize,
    pub args: TraceArgs<'a>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TraceArgs<'a> {
    pub step: u64,
    pub slot: usize,
    pub held_out: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<Cow<'a, str>>,
    /// A process's label.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Cow<'a, str>>,
}
