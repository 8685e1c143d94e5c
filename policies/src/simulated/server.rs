//! How long calls take: a queue, first come first served, before a number of places.

use std::{cell::RefCell, cmp::Reverse, collections::BinaryHeap, time::Duration};

use rand_distr::{Distribution, LogNormal};
use rubrium_actors::clock;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Random, SimulatedSpec};

pub struct Server {
    latency: f64,
    tokens_per_second: f64,
    places: usize,
    /// When each place that has been used is free again.
    free_at: RefCell<BinaryHeap<Reverse<Instant>>>,
}

/// The clock ticks in milliseconds.
fn ticks(seconds: f64) -> Duration {
    Duration::from_millis((seconds * 1e3).round() as u64)
}

/// Lets virtual time pass. Beside a real model there is none, and nothing is gained by waiting.
pub async fn take(seconds: f64) {
    if clock::is_virtual() {
        sleep(ticks(seconds)).await;
    }
}

impl Server {
    pub fn new(spec: &SimulatedSpec) -> Self {
        let SimulatedSpec { latency, tokens_per_second, concurrency, .. } = *spec;
        Self { latency, tokens_per_second, places: concurrency.get(), free_at: RefCell::default() }
    }

    /// Waits for outputs of these lengths, and returns when work on the first began.
    pub async fn serve(&self, lengths: impl Iterator<Item = usize>, random: &mut Random) -> Option<Instant> {
        if !clock::is_virtual() {
            return None;
        }
        let jitter = LogNormal::new(0.0, 0.3).expect("a valid spread");
        let now = Instant::now();
        let (mut began, mut ended) = (None, now);
        for length in lengths {
            let mut free_at = self.free_at.borrow_mut();
            let freed = if free_at.len() == self.places { free_at.pop() } else { None };
            let start = freed.map_or(now, |Reverse(freed)| freed.max(now));
            let end = start + ticks(self.latency * jitter.sample(random) + length as f64 / self.tokens_per_second);
            free_at.push(Reverse(end));
            began.get_or_insert(start);
            ended = ended.max(end);
        }
        sleep_until(ended).await;
        began
    }

    pub fn clear(&self) {
        self.free_at.borrow_mut().clear();
    }
}
