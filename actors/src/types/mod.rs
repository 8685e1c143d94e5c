//! The vocabulary: tasks, requests, samples, rubrics, verdicts, training batches, metrics and failures.

mod chat;
mod conversation;
mod declared;
mod failure;
mod figure;
mod message;
mod metrics;
mod nested;
mod numbers;
mod request;
mod shown;
mod similarity;
mod store;
mod task;
mod template;
mod tokens;
mod update;
mod usage;
mod verdict;

pub use chat::{ChatMessage, escape_all};
pub use conversation::{Conversation, ToolCall, Turn};
pub use declared::{Declared, OptionKind, ensure_no_secret};
pub use failure::{Failure, Skip, ValidationErrors, broken, suggestion};
pub use figure::{Figure, Labelled};
pub use message::{
    Criterion, Graded, Kind, Origin, Rejected, RewardGroup, Rubric, Sample, Value, Verdicts, split_thinking,
};
pub use metrics::{METRICS_TARGET, Metrics};
pub use nested::{Each, FOR_EACH, NestedTask, Question};
pub use numbers::Numbers;
pub use request::{Draw, Prompt, Purpose, Request, Sampling, StopStrings};
pub use similarity::Shingles;
pub(crate) use store::History;
pub use store::{Bank, Pool, PoolChange, PoolEdit, Stores};
pub use task::{Episode, Given, Task};
pub use template::{Template, jinja_environment};
pub use tokens::{LaterPrompt, Row, Tokens};
pub use update::*;
pub use usage::{Budget, Meter, Usage};
pub use verdict::{Form, Levels, TokenChoice, Verdict};
