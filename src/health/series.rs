//! A metric over a run's steps, averaged over stretches that are long enough to go by.

use super::{FEWEST_EPISODES, Figures};

pub struct Series {
    pub metric: String,
    /// For each step that has the metric, the sums up to it.
    sums: Vec<Sums>,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    step: u64,
    episodes: f64,
    value: f64,
}

impl Series {
    pub fn new(metric: String) -> Self {
        Self { metric, sums: vec![Sums::default()] }
    }

    fn last(&self) -> Sums {
        self.sums[self.sums.len() - 1]
    }

    pub fn add(&mut self, step: u64, figures: &Figures) {
        let (last, episodes) = (self.last(), figures.or_zero("episodes"));
        if let Some(value) = figures.get(&self.metric) {
            self.sums.push(Sums { step, episodes: last.episodes + episodes, value: last.value + episodes * value });
        }
    }

    /// The mean of the stretch that ends at `step`, or of the first if that ends later.
    pub fn at(&self, step: u64) -> Option<f64> {
        let first = self.sums.partition_point(|sums| sums.episodes < FEWEST_EPISODES);
        let end = self.sums.get(first.max(self.sums.partition_point(|sums| sums.step <= step) - 1))?;
        self.mean(*end, FEWEST_EPISODES)
    }

    /// The mean of the run's last tenth, so that a long run doesn't get many chances at one unlucky stretch.
    pub fn lately(&self) -> Option<f64> {
        self.mean(self.last(), FEWEST_EPISODES.max(self.last().episodes / 10.0))
    }

    fn mean(&self, end: Sums, episodes: f64) -> Option<f64> {
        let start =
            self.sums[self.sums.partition_point(|sums| sums.episodes <= end.episodes - episodes).checked_sub(1)?];
        Some((end.value - start.value) / (end.episodes - start.episodes))
    }
}
