//! Tasks that a node sends, each of which is run as an episode within its own.

use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::types::{Episode, Value, broken};

/// The most tasks that one node sends in one episode.
const MOST_NESTED: usize = 64;
/// The input that has a node fire once for each task.
pub const FOR_EACH: &str = "for_each";

/// A task that a model wrote.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub question: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ground_truth: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NestedTask {
    /// Absent where an output held none.
    pub task: Option<Question>,
    /// The share of the tasks sent with it, and itself, that are near-duplicates of it.
    pub similar: f64,
    #[serde(skip)]
    pub episode: Option<Arc<Episode>>,
}

impl NestedTask {
    /// Of a node whose option `n` is how many it sends.
    pub fn fan_out_problems(n: usize) -> Vec<String> {
        broken([((1..=MOST_NESTED).contains(&n), &format!("`n` must be from 1 to {MOST_NESTED}"))])
    }
}

/// What a nested node sent for each task. It sent nothing where there was no task, or that episode was dropped.
#[derive(Clone, Debug)]
pub struct Each(pub Arc<[Option<Sent>]>);
type Sent = (Arc<Episode>, Value);

impl Each {
    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().flatten().map(|(_, value)| value)
    }
}

impl Serialize for Each {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|sent| sent.as_ref().map(|(_, value)| value)))
    }
}
