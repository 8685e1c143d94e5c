//! Named figures that add up over the episodes of a step.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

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
        for (name, &tally) in &other.0 {
            self.add(format!("{prefix}{name}"), tally);
        }
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        let Tally { sum, out_of } = *self.0.get(name)?;
        (out_of != Some(0.0)).then(|| sum / out_of.unwrap_or(1.0))
    }

    /// A flat object, in which whole totals are integers.
    pub fn to_json(&self) -> serde_json::Map<String, serde_json::Value> {
        let entry = |(name, tally): (&String, &Tally)| {
            let value = self.get(name)?;
            let is_count = tally.out_of.is_none() && value.fract() == 0.0;
            Some((name.clone(), if is_count { (value as i64).into() } else { value.into() }))
        };
        self.0.iter().filter_map(entry).collect()
    }

    fn add(&mut self, name: String, more: Tally) {
        let tally = self.0.entry(name).or_default();
        tally.sum += more.sum;
        tally.out_of = more.out_of.map(|whole| whole + tally.out_of.unwrap_or(0.0));
    }
}
