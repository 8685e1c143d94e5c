//! Tells when the actors have done all that they can without a model's help.
//!
//! A policy that forms its batches only then gets the same batches in every run, whatever the thread timing.
//! All actors share one thread, and each counts a beat whenever it does anything.

use std::{cell::Cell, future::poll_fn, pin::pin};

thread_local! {
    /// Belongs to the thread, as the executor does: tokio gives a task no way to ask whether another is ready.
    static BEATS: Cell<u64> = const { Cell::new(0) };
}

pub(crate) fn beat() {
    BEATS.set(BEATS.get().wrapping_add(1));
}

/// Beats each time `work` is polled.
pub(crate) async fn tracked<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        beat();
        work.as_mut().poll(context)
    })
    .await
}

/// Returns once every actor is waiting on something outside this thread.
pub async fn settled() {
    // Each yield lets every ready task run. One quiet round isn't proof: a task that used up its
    // cooperative budget is put back in the queue a round late. Nor can a task wait for tokio to go idle, so it counts.
    const QUIET_ROUNDS: u32 = 3;
    let mut quiet = 0;
    while quiet < QUIET_ROUNDS {
        let before = BEATS.get();
        tokio::task::yield_now().await;
        quiet = if BEATS.get() == before { quiet + 1 } else { 0 };
    }
}
