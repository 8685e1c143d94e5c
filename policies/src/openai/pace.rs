//! Spreads calls evenly, to stay under a limit for each minute.

use std::{cell::Cell, num::NonZeroUsize, time::Duration};

use tokio::time::{Instant, sleep_until};

pub struct Pace {
    per_minute: Option<NonZeroUsize>,
    /// When all that was taken so far will have been paid for.
    free_at: Cell<Instant>,
}

impl Pace {
    pub fn new(per_minute: Option<NonZeroUsize>) -> Self {
        Self { per_minute, free_at: Cell::new(Instant::now()) }
    }

    /// Waits for its turn to use `amount`.
    pub async fn take(&self, amount: usize) {
        if let Some(turn) = self.owe(amount) {
            sleep_until(turn).await;
        }
    }

    /// Makes later calls wait for `amount`. Returns when that wait begins.
    pub fn owe(&self, amount: usize) -> Option<Instant> {
        let turn = self.free_at.get().max(Instant::now());
        self.free_at
            .set(turn + Duration::from_secs_f64(60.0 * amount.min(1 << 30) as f64 / self.per_minute?.get() as f64));
        Some(turn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn calls_are_spread_and_idle_time_is_not_saved_up() {
        let pace = Pace::new(NonZeroUsize::new(600));
        tokio::time::sleep(Duration::from_secs(100)).await;
        let start = Instant::now();
        let started = async |amount| {
            pace.take(amount).await;
            start.elapsed().as_secs()
        };
        assert_eq!(futures::future::join_all([10, 50, 10].map(started)).await, [0, 1, 6]);
    }
}
