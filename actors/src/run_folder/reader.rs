//! Streams a run's logs, which may still be growing.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, ErrorKind},
    path::Path,
};

use anyhow::{Context, Result};
use indexmap::IndexMap;

use super::{COST, EPISODES, EVAL, EpisodeRecord, FORMAT, Format, METRICS, TRACE, TraceEvent, WARNINGS};

/// One line of `metrics.jsonl`.
#[derive(Debug)]
pub struct StepRecord {
    pub number: u64,
    /// The prompt and output tokens of all nodes, in this step and those before it. Evaluations don't count, nor
    /// does the scoring that a learner asks of its KL model.
    pub tokens: f64,
    /// Likewise, the steps' time.
    pub seconds: f64,
    pub metrics: IndexMap<String, f64>,
}

#[derive(Clone, Copy)]
pub struct Reader<'a>(&'a Path);

impl<'a> Reader<'a> {
    /// Refuses a folder that a later release wrote in a later format.
    pub fn open(folder: &'a Path) -> Result<Self> {
        let format = Self(folder).text(FORMAT)?;
        format
            .as_deref()
            .map_or(Ok(()), Format::check)
            .with_context(|| format!("can't read the run in {}", folder.display()))?;
        Ok(Self(folder))
    }

    pub fn for_each_step(self, mut read: impl FnMut(StepRecord)) -> Result<()> {
        let (mut tokens, mut seconds) = (0.0, 0.0);
        for_each_line(&self.0.join(METRICS), |line| {
            // A figure that is not finite is logged as null.
            let logged: IndexMap<String, Option<f64>> = serde_json::from_str(line)?;
            let metrics: IndexMap<_, _> = logged.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
            let number = *metrics.get("step").context("it has no `step`")? as u64;
            let of_groups = metrics.keys().filter(|key| key.ends_with("/constant_share"));
            let learners: Vec<_> = of_groups.filter_map(|key| key.split('/').next()).collect();
            let counts = |key: &str| matches!(key.split_once('/'), Some((node, "prompt_tokens" | "output_tokens")) if !learners.contains(&node));
            tokens += metrics.iter().filter(|(key, _)| counts(key)).map(|(_, count)| count).sum::<f64>();
            seconds += metrics.get("step_seconds").unwrap_or(&0.0);
            read(StepRecord { number, tokens, seconds, metrics });
            Ok(())
        })
    }

    /// The trained episodes or the held-out ones, each with its line as it stands.
    pub fn for_each_episode(self, held_out: bool, mut read: impl FnMut(EpisodeRecord, &str)) -> Result<()> {
        for_each_line(&self.0.join(if held_out { EVAL } else { EPISODES }), |line| {
            read(serde_json::from_str(line)?, line);
            Ok(())
        })
    }

    pub fn for_each_trace_event(self, mut read: impl FnMut(TraceEvent)) -> Result<()> {
        for_each_line(&self.0.join(TRACE), |line| {
            let line = line.trim_matches(['[', ']', ',', ' ']);
            if !line.is_empty() {
                read(serde_json::from_str(line)?);
            }
            Ok(())
        })
    }

    pub fn warnings(self) -> Result<Vec<String>> {
        Ok(self.text(WARNINGS)?.unwrap_or_default().lines().map(Into::into).collect())
    }

    /// What served models have cost so far.
    pub fn cost(self) -> Result<f64> {
        let cost = self.text(COST)?.map_or(Ok(0.0), |text| serde_json::from_str(&text));
        cost.with_context(|| format!("can't read {}", self.0.join(COST).display()))
    }

    fn text(self, name: &str) -> Result<Option<String>> {
        let path = self.0.join(name);
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => text.map(Some).with_context(|| format!("can't read {}", path.display())),
        }
    }
}

/// A file that is absent has no lines. A last line with no line break may be half written, so it may fail in silence.
fn for_each_line(path: &Path, mut read: impl FnMut(&str) -> Result<()>) -> Result<()> {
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
