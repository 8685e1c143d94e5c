//! Stops a run that is losing too many of its episodes.

use std::collections::VecDeque;

use anyhow::{Result, bail};

use super::outcome::Outcome;
use crate::run_folder::Dropped;

pub(super) struct DropGuard {
    recent: VecDeque<bool>,
    span: usize,
    share: f64,
}

impl DropGuard {
    /// Allows `share` of any `span` episodes in a row to be dropped.
    pub fn new(span: usize, share: f64) -> Self {
        Self { recent: VecDeque::new(), span, share }
    }

    pub fn admit(&mut self, outcomes: &[Outcome]) -> Result<()> {
        for Outcome { record, .. } in outcomes {
            self.recent.push_front(record.dropped.is_some());
            self.recent.truncate(self.span);
            let Some(Dropped { node, detail, .. }) = &record.dropped else { continue };
            let dropped = self.recent.iter().filter(|&&dropped| dropped).count();
            if dropped as f64 > self.share * self.span as f64 {
                bail!(
                    "{dropped} of the last {} episodes were dropped, more than run.max_dropped allows. \
                     The last was task `{}`, at node `{node}`: {detail}",
                    self.recent.len(),
                    record.task
                );
            }
        }
        Ok(())
    }
}
