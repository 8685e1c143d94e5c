//! The schema of a run's folder, which the driver writes and every command reads: its files, and a type for each.

mod episode;
mod reader;
mod results;
mod trace;
mod writer;

use serde::{Deserialize, Serialize};

pub(crate) use self::writer::{Writer, replace_file};
pub use self::{
    episode::{Dropped, EpisodeRecord, RewardRecord, SampleRecord},
    reader::{Reader, StepRecord},
    results::{Breakdown, Estimate, Results},
    trace::{TraceArgs, TraceEvent},
    writer::claim_folder,
};
pub use crate::types::Numbers;

/// Of the folder and its checkpoints. A new key or file that older readers can pass over doesn't change it.
pub const FORMAT_VERSION: u64 = 2;

/// A [`Format`]. A folder without one has format 2.
pub const FORMAT: &str = "format.json";
pub const SCENARIO: &str = "scenario.toml";
/// Stands in for [`SCENARIO`] in the folder of a run with phases.
pub const PHASES: &str = "phases.toml";
/// A [`StepRecord`]'s metrics on each line.
pub const METRICS: &str = "metrics.jsonl";
/// An [`EpisodeRecord`] on each line.
pub const EPISODES: &str = "episodes.jsonl";
/// The same for held-out episodes.
pub const EVAL: &str = "eval.jsonl";
/// The last evaluation's [`Results`].
pub const RESULTS: &str = "results.json";
/// An array with a [`TraceEvent`] on each line, which a run that has not ended leaves open.
pub const TRACE: &str = "trace.json";
/// A line for each warning that stands. A healthy run has no such file.
pub const WARNINGS: &str = "warnings.txt";
/// A number. Unlike the logs it is never cut back, since money spent on a lost step is still spent.
pub const COST: &str = "cost.json";
pub const TENSORBOARD: &str = "tensorboard/events.out.tfevents.0.rubrium";
pub const CHECKPOINTS: &str = "checkpoints";
/// The exported model, here and in each model's folder of a checkpoint.
pub const MODEL: &str = "model";

/// Where a file that a node writes lies.
pub fn data_file(name: &str) -> String {
    format!("data/{name}")
}

/// Starts a checkpoint's state too.
#[derive(Debug, Serialize, Deserialize)]
pub struct Format {
    pub format_version: u64,
}

impl Format {
    /// Fails unless this JSON object is of a format that can be read.
    pub(crate) fn check(json: &str) -> anyhow::Result<()> {
        let Self { format_version } = serde_json::from_str(json)?;
        anyhow::ensure!(
            format_version == FORMAT_VERSION,
            "it has format {format_version}, and this Rubrium reads {FORMAT_VERSION}"
        );
        Ok(())
    }
}
