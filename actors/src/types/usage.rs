//! What model calls use up: tokens and money.

use std::{
    ops::AddAssign,
    sync::{Arc, Mutex, MutexGuard},
};

use crate::types::Metrics;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub cost: f64,
    /// Calls to a server that were made again.
    pub retries: usize,
    /// Verdicts that were had without asking.
    pub reused: usize,
    /// When work began, if the request had to queue for that.
    pub began: Option<tokio::time::Instant>,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.prompt_tokens += more.prompt_tokens;
        self.output_tokens += more.output_tokens;
        self.cost += more.cost;
        self.retries += more.retries;
        self.reused += more.reused;
        self.began = self.began.into_iter().chain(more.began).min();
    }
}

impl Usage {
    pub fn tokens(prompt_tokens: usize, output_tokens: usize) -> Self {
        Self { prompt_tokens, output_tokens, ..Self::default() }
    }

    pub(crate) fn tally(&self, metrics: &mut Metrics) {
        metrics.total("prompt_tokens", self.prompt_tokens as f64);
        let rest = [
            ("output_tokens", self.output_tokens as f64),
            ("cost", self.cost),
            ("retries", self.retries as f64),
            ("reused_verdicts", self.reused as f64),
        ];
        rest.into_iter().filter(|(_, amount)| *amount > 0.0).for_each(|(name, amount)| metrics.total(name, amount));
    }
}

/// A running total that requests share.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Usage>>);

impl Meter {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Usage> {
        self.0.lock().expect("adding never panics")
    }
}

/// What this process has spent on a run, and may spend.
#[derive(Clone, Debug, Default)]
pub struct Budget {
    pub(crate) meter: Meter,
    most: Arc<Mutex<Option<f64>>>,
}

impl Budget {
    pub fn spent(&self) -> f64 {
        self.meter.lock().cost
    }

    /// A policy that charges asks this before each call, and skips with [`Skip::OVER_BUDGET`](crate::types::Skip).
    pub fn is_spent(&self) -> bool {
        self.most.lock().is_ok_and(|most| most.is_some_and(|most| self.spent() >= most))
    }

    /// Allows this much more, and no more.
    pub(crate) fn allow(&self, more: f64) {
        self.most.lock().into_iter().for_each(|mut most| *most = Some(self.spent() + more));
    }
}
