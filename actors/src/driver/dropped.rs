//! Stops a run that is losing too many of its episodes.

use std::collections::VecDeque;

use anyhow::{Result, bail};

use super::outcome::Outcome;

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
        for outcome in outcomes {
            self.recent.push_front(outcome.dropped.is_some());
            self.recent.truncate(self.span);
            let Some((node, why)) = &outcome.dropped else { continue };
            let dropped = self.recent.iter().filter(|&&dropped| dropped).count();
            if dropped as f64 > self.share * self.span as f64 {
                bail!(
                    "{dropped} of the last {} episodes were dropped, more than run.max_dropped allows. \
                     The last was task `{}`, at node `{node}`: {why}",
                    self.recent.len(),
                    outcome.task
                );
            }
        }
        Ok(())
    }
}
