//! How things go wrong: errors before a run, and failures during one.

use std::{any::Any, fmt};

use indexmap::IndexMap;
use serde::Serialize;

/// Why a node has no value for an episode.
#[derive(Debug)]
pub enum Failure {
    /// Drops this episode; the run goes on.
    Skip(Skip),
    /// Ends the run.
    Fatal(anyhow::Error),
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Skip {
    /// A short name that skips are counted by.
    pub cause: &'static str,
    pub detail: String,
}

impl Skip {
    /// Whether what was asked can have caused it. An outage or a spent budget is no fault of a criterion's or a task's.
    pub fn may_be_the_prompts_doing(&self) -> bool {
        matches!(self.cause, Self::UNREADABLE_VERDICT | Self::PROMPT_TOO_LONG | Self::UNFIT_TASK | "request_refused")
    }

    /// A role objects to a task that a model wrote.
    pub const UNFIT_TASK: &str = "unfit_task";
    pub const PROMPT_TOO_LONG: &str = "prompt_too_long";
    pub const UNREADABLE_VERDICT: &str = "unreadable_verdict";
    pub const OVER_BUDGET: &str = "over_budget";
}

impl Failure {
    pub fn skip(cause: &'static str, detail: impl Into<String>) -> Self {
        Self::Skip(Skip { cause, detail: detail.into() })
    }

    pub fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::Fatal(anyhow::anyhow!("panicked: {}", text.unwrap_or("(no message)")))
    }

    /// For work that belongs to no episode, where nothing can be skipped.
    pub fn into_error(self) -> anyhow::Error {
        match self {
            Self::Skip(skip) => anyhow::anyhow!(skip.detail),
            Self::Fatal(error) => error,
        }
    }
}

impl From<Skip> for Failure {
    fn from(skip: Skip) -> Self {
        Self::Skip(skip)
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Fatal(error.into())
    }
}

/// Everything found wrong with a scenario or its data, each with its place.
#[derive(Debug, Default)]
pub struct ValidationErrors {
    pub messages: Vec<String>,
    /// Roles' objections to tasks, as they gave them.
    pub(crate) causes: Vec<anyhow::Error>,
}

impl ValidationErrors {
    const MOST_SHOWN: usize = 50;

    pub fn add(&mut self, place: impl fmt::Display, problem: impl fmt::Display) {
        self.messages.push(format!("{place}: {problem}"));
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Whether a role objected to a task with an error of this type.
    pub fn has<E: std::error::Error + Send + Sync + 'static>(&self) -> bool {
        self.causes.iter().any(anyhow::Error::is::<E>)
    }

    /// A line for each error, but only one for a problem that many rows share.
    fn lines(&self) -> Vec<String> {
        let mut by_problem: IndexMap<&str, Vec<&str>> = IndexMap::new();
        for error in &self.messages {
            let of_row = error.split_once(": ").filter(|(place, _)| place.ends_with(|c: char| c.is_ascii_digit()));
            by_problem.entry(of_row.map_or(error.as_str(), |(_, problem)| problem)).or_default().push(error);
        }
        let lines = |errors: Vec<&str>| match errors[..] {
            [first, _, _, .., last] => {
                let (more, last) = (errors.len() - 1, last.split(": ").next().unwrap_or_default());
                vec![format!("{first}\n    and the same in {more} more rows, up to {last}")]
            }
            _ => errors.iter().map(|error| error.to_string()).collect(),
        };
        by_problem.into_values().flat_map(lines).collect()
    }
}

impl fmt::Display for ValidationErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} error{}", self.messages.len(), if self.messages.len() == 1 { "" } else { "s" })?;
        let lines = self.lines();
        for error in lines.iter().take(Self::MOST_SHOWN) {
            write!(f, "\n  {error}")?;
        }
        if lines.len() > Self::MOST_SHOWN {
            write!(f, "\n  and {} more", lines.len() - Self::MOST_SHOWN)?;
        }
        Ok(())
    }
}

impl std::error::Error for ValidationErrors {}

/// The tail of an "unknown name" message: the nearest known name, or all of them if none is near.
pub fn suggestion<S: AsRef<str>>(unknown: &str, known: impl IntoIterator<Item = S>) -> String {
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let likeness = |name: &String| strsim::jaro_winkler(unknown, name);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("known: {}", known.join(", ")),
        None => "there are none".into(),
    }
}

/// The problems among some options: the words of each rule that doesn't hold.
pub fn broken<const N: usize>(rules: [(bool, &str); N]) -> Vec<String> {
    rules.into_iter().filter(|(holds, _)| !holds).map(|(_, rule)| rule.into()).collect()
}
