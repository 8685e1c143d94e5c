//! Named figures that add up over the episodes of a step.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// The target of the `tracing` event that carries each step's `metrics`, as JSON, and the `run` that they are of.
pub const METRICS_TARGET: &str = "rubrium::metrics";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metrics(IndexMap<String, Tally>);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Tally {
    sum: f64,
    /// Absent for a plain total.
    out_of: Option<f64>,
}

impl Metrics {
    /// Adds to a figure that is reported as a sum.
    pub fn total(&mut self, name: impl Into<String>, value: f64) {
        self.add(name.into(), Tally { sum: value, out_of: None });
    }

    /// Adds to a figure that is reported as all the parts over all the wholes, or not at all if those are 0.
    pub fn share(&mut self, name: impl Into<String>, part: f64, whole: f64) {
        self.add(name.into(), Tally { sum: part, out_of: Some(whole) });
    }

    pub fn mean(&mut self, name: impl Into<String>, values: impl IntoIterator<Item = impl Into<f64>>) {
        let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value.into(), count + 1.0));
        self.share(name, sum, count);
    }

    /// Adds all of `other`, with `prefix` before each name.
    pub fn absorb(&mut self, prefix: &str, other: &Self) {
        let mut whole = String::from(prefix);
        for (name, &tally) in &other.0 {
            whole.replace_range(prefix.len().., name);
            match self.0.get_mut(&whole) {
                Some(held) => held.add(tally),
                None => self.add(whole.clone(), tally),
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.value()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().filter_map(|(name, tally)| Some((name.as_str(), tally.value()?)))
    }

    /// A flat object, in which whole totals are integers.
    pub fn to_json(&self) -> serde_json::Map<String, serde_json::Value> {
        let entry = |(name, tally): (&String, &Tally)| {
            let value = tally.value()?;
            let is_count = tally.out_of.is_none() && value.fract() == 0.0;
            Some((name.clone(), if is_count { (value as i64).into() } else { value.into() }))
        };
        self.0.iter().filter_map(entry).collect()
    }

    fn add(&mut self, name: String, more: Tally) {
        self.0.entry(name).or_default().add(more);
    }
}

impl Tally {
    fn add(&mut self, more: Self) {
        self.sum += more.sum;
        self.out_of = more.out_of.map(|whole| whole + self.out_of.unwrap_or(0.0));
    }

    fn value(self) -> Option<f64> {
        (self.out_of != Some(0.0)).then(|| self.sum / self.out_of.unwrap_or(1.0))
    }
}
