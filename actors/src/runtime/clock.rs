//! A run's clock. Where every model is simulated it is virtual: it jumps ahead whenever all the actors are waiting.

use std::{
    cell::Cell,
    sync::mpsc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use tokio::{runtime, task::spawn_blocking, time::Instant};

thread_local! {
    /// Describes this thread's runtime, which tokio can't be asked whether its clock is paused.
    static IS_VIRTUAL: Cell<bool> = const { Cell::new(false) };
}

/// Whether the run on this thread has a virtual clock.
pub fn is_virtual() -> bool {
    IS_VIRTUAL.get()
}

/// Waits for something outside the run, such as another process, for at most `limit` of real time. A role uses this in
/// place of tokio's `timeout`, which a virtual clock would jump straight to.
pub async fn real_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    if !is_virtual() {
        return tokio::time::timeout(limit, work).await.ok();
    }
    // tokio holds a paused clock still for as long as a blocking task runs.
    let (_held, released) = mpsc::channel::<()>();
    tokio::select! {
        biased;
        done = work => Some(done),
        _ = async { spawn_blocking(move || released.recv_timeout(limit)).await } => None,
    }
}

/// Runs actors on this thread until `work` is done.
pub(crate) fn block_on<T>(is_virtual: bool, work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = runtime::Builder::new_current_thread().enable_all().start_paused(is_virtual).build()?;
    IS_VIRTUAL.set(is_virtual);
    let done = actix::System::with_tokio_rt(|| runtime).block_on(work);
    IS_VIRTUAL.set(false);
    done
}

/// Tells how long a run has been going, over all the processes that have worked on it.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    resumed: Instant,
    before: Duration,
}

impl Clock {
    pub async fn resume(before: Duration) -> Self {
        if is_virtual() {
            // The order of timers that end together depends on the time itself.
            tokio::time::advance(before).await;
        }
        Self { resumed: Instant::now(), before }
    }

    pub fn at(self, instant: Instant) -> Duration {
        self.before + (instant - self.resumed)
    }

    pub fn now(self) -> Duration {
        self.at(Instant::now())
    }

    /// Seconds since 1970, which is when a virtual run begins.
    pub fn date(self) -> f64 {
        if is_virtual() { self.now() } else { SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }.as_secs_f64()
    }
}
