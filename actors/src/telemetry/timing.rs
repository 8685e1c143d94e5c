//! When a firing and its model calls ran, and how much of that was spent in a queue.

use std::{rc::Rc, time::Duration};

use tokio::time::Instant;

use crate::types::{Meter, Usage};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Period {
    pub start: Instant,
    pub end: Instant,
}

impl Period {
    pub fn since(start: Instant) -> Self {
        Self { start, end: Instant::now() }
    }

    pub fn length(self) -> Duration {
        self.end - self.start
    }
}

/// One call to a model: a group of samples, or of verdicts.
pub(crate) struct Call {
    pub model: Rc<str>,
    pub start: Instant,
    /// Absent if the firing ended without waiting for it.
    pub end: Option<Instant>,
    pub meter: Meter,
}

impl Call {
    pub fn usage(&self) -> Usage {
        *self.meter.lock()
    }

    /// All of it, and the part after the model began to work on it.
    pub fn periods(&self, firing_end: Instant) -> [Period; 2] {
        let end = self.end.unwrap_or(firing_end);
        let began = self.usage().began.unwrap_or(self.start).clamp(self.start, end);
        [self.start, began].map(|start| Period { start, end })
    }
}

pub(crate) struct Timing {
    pub period: Period,
    pub calls: Vec<Call>,
}

impl Timing {
    /// For how long the firing had calls out, and no model was working on any of them.
    pub fn queued(&self) -> Duration {
        let (whole, worked) = self.calls.iter().map(|call| call.periods(self.period.end).into()).unzip();
        covered(whole) - covered(worked)
    }
}

fn covered(mut periods: Vec<Period>) -> Duration {
    periods.sort_unstable_by_key(|period| period.start);
    let mut reached = None;
    let new_part = |period: Period| {
        let from = reached.map_or(period.start, |reached| period.start.max(reached));
        reached = Some(from.max(period.end));
        period.end.saturating_duration_since(from)
    };
    periods.into_iter().map(new_part).sum()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn queue_time_is_the_moments_when_calls_wait_and_none_is_served(calls in vec([0..20u64, 0..9, 0..9], 0..6)) {
            let zero = Instant::now();
            let at = |seconds| zero + Duration::from_secs(seconds);
            let call = |&[start, wait, work]: &[u64; 3]| {
                let meter = Meter::default();
                meter.lock().began = Some(at(start + wait));
                Call { model: "".into(), start: at(start), end: Some(at(start + wait + work)), meter }
            };
            let timing = Timing { period: Period { start: zero, end: at(40) }, calls: calls.iter().map(call).collect() };
            let waits = |now: &u64| calls.iter().any(|&[start, wait, _]| (start..start + wait).contains(now));
            let works = |now: &u64| calls.iter().any(|&[s, wait, work]| (s + wait..s + wait + work).contains(now));
            prop_assert_eq!(timing.queued().as_secs(), (0..40).filter(|now| waits(now) && !works(now)).count() as u64);
        }
    }
}
