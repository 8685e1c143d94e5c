//! An evaluation's figures, as a whole and by tag.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    pub step: u64,
    pub tasks: usize,
    /// These are in no figure.
    pub dropped: usize,
    pub figures: IndexMap<String, Breakdown>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Breakdown {
    #[serde(flatten)]
    pub whole: Estimate,
    pub tags: BTreeMap<String, Estimate>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Estimate {
    pub value: f64,
    /// The 95% bootstrap interval. One task gives none.
    pub interval: Option<[f64; 2]>,
    pub tasks: usize,
}
