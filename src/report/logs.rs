//! Streams a run's logs, which may still be growing.

use std::{
    fs::File,
    io::{BufRead, BufReader, ErrorKind},
    path::Path,
};

use anyhow::{Context, Result};
use indexmap::IndexMap;

pub const SCENARIO: &str = "scenario.toml";
pub const METRICS: &str = "metrics.jsonl";
pub const EPISODES: &str = "episodes.jsonl";
pub const EVAL: &str = "eval.jsonl";
pub const TRACE: &str = "trace.json";

/// A file that is absent has no lines. A last line with no line break may be half written, so it may fail in silence.
pub fn for_each_line(path: &Path, mut read: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let unreadable = || format!("can't read {}", path.display());
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => BufReader::with_capacity(1 << 16, file.with_context(unreadable)?),
    };
    let mut line = Vec::new();
    for number in 1u64.. {
        line.clear();
        file.read_until(b'\n', &mut line).with_context(unreadable)?;
        let outcome = match str::from_utf8(line.trim_ascii()) {
            Ok("") => Ok(()),
            text => text.map_err(Into::into).and_then(&mut read),
        };
        if !line.ends_with(b"\n") {
            break;
        }
        outcome.with_context(|| format!("{}:{number} is damaged", path.display()))?;
    }
    Ok(())
}

/// One line of `metrics.jsonl`.
pub struct Step {
    pub number: u64,
    /// The prompt and output tokens of all nodes, in this step and those before it. Evaluations don't count, nor
    /// does the scoring that a learner asks of its KL model.
    pub tokens: f64,
    /// Likewise, the steps' time.
    pub seconds: f64,
    pub metrics: IndexMap<String, f64>,
}

pub fn for_each_step(run: &Path, mut read: impl FnMut(Step)) -> Result<()> {
    let (mut tokens, mut seconds) = (0.0, 0.0);
    for_each_line(&run.join(METRICS), |line| {
        // A figure that is not finite is logged as null.
        let logged: IndexMap<String, Option<f64>> = serde_json::from_str(line)?;
        let metrics: IndexMap<_, _> = logged.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let number = *metrics.get("step").context("it has no `step`")? as u64;
        let of_groups = metrics.keys().filter(|key| key.ends_with("/constant_share"));
        let learners: Vec<_> = of_groups.filter_map(|key| key.split('/').next()).collect();
        let counts = |key: &str| matches!(key.split_once('/'), Some((node, "prompt_tokens" | "output_tokens")) if !learners.contains(&node));
        tokens += metrics.iter().filter(|(key, _)| counts(key)).map(|(_, count)| count).sum::<f64>();
        seconds += metrics.get("step_seconds").unwrap_or(&0.0);
        read(Step { number, tokens, seconds, metrics });
        Ok(())
    })
}
