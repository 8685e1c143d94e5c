//! A benchmark's figures. Each is a ratio of two sums over the tasks, which covers means and pooled shares alike.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// One task's part in a figure.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figure {
    pub part: f64,
    pub whole: f64,
    /// Its part and whole under each tag. The task's own tags are added to these.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub tags: IndexMap<String, [f64; 2]>,
    /// Bounds on the ratio over all the tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clip: Option<[f64; 2]>,
    /// Verdicts beside their labels, for the figures that are no ratio, such as AUC.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labelled: Vec<Labelled>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Labelled {
    /// Whether the judge found the criterion met.
    pub met: bool,
    pub p: Option<f64>,
    /// The share of the raters who did.
    pub label: f64,
}

impl Figure {
    pub fn share(part: f64, whole: f64) -> Self {
        Self { part, whole, ..Self::default() }
    }

    pub fn mean(values: impl IntoIterator<Item = impl Into<f64>>) -> Self {
        values.into_iter().fold(Self::default(), |sum, value| Self::share(sum.part + value.into(), sum.whole + 1.0))
    }

    pub fn add<'a>(&mut self, part: f64, whole: f64, tags: impl IntoIterator<Item = &'a str>) {
        (self.part, self.whole) = (self.part + part, self.whole + whole);
        for tag in tags {
            let sum = self.tags.entry(tag.into()).or_default();
            *sum = [sum[0] + part, sum[1] + whole];
        }
    }

    /// Counts all of it under each tag.
    pub fn tagged(mut self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tags.extend(tags.into_iter().map(|tag| (tag.into(), [self.part, self.whole])));
        self
    }

    /// `None` if the wholes come to 0.
    pub fn ratio(shares: impl IntoIterator<Item = [f64; 2]>, clip: Option<[f64; 2]>) -> Option<f64> {
        let [part, whole] = shares.into_iter().fold([0.0; 2], |sum, share| [sum[0] + share[0], sum[1] + share[1]]);
        let [low, high] = clip.unwrap_or([f64::NEG_INFINITY, f64::INFINITY]);
        (whole > 0.0).then(|| (part / whole).clamp(low, high))
    }
}
