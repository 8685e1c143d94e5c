//! Asks a run to checkpoint and stop, from any thread.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Stop {
    is_asked: AtomicBool,
    is_armed: AtomicBool,
    asked: Notify,
}

pub(crate) struct Armed<'a>(&'a Stop);

impl Stop {
    /// Returns whether a run is under way to hear it. If none is, there is nothing to lose by exiting at once.
    pub fn ask(&self) -> bool {
        self.is_asked.store(true, SeqCst);
        self.asked.notify_one();
        self.is_armed.load(SeqCst)
    }

    pub fn is_asked(&self) -> bool {
        self.is_asked.load(SeqCst)
    }

    pub(crate) async fn asked(&self) {
        while !self.is_asked() {
            self.asked.notified().await;
        }
    }

    pub(crate) fn arm(&self) -> Armed<'_> {
        self.is_armed.store(true, SeqCst);
        Armed(self)
    }
}

impl Drop for Armed<'_> {
    fn drop(&mut self) {
        self.0.is_armed.store(false, SeqCst);
    }
}
