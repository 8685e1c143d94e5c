//! What the first rank writes as a run goes.

use anyhow::Result;
use tracing::info;

use super::trace::Trace;
use crate::{
    checkpoint::State,
    run_folder::{METRICS, TENSORBOARD, Writer},
    runtime::clock::Clock,
    scenario::Scenario,
    telemetry::tensorboard,
    types::{METRICS_TARGET, Metrics},
};

pub(super) struct Logs {
    pub folder: Writer,
    pub trace: Trace,
    clock: Clock,
}

impl Logs {
    /// Cuts away whatever was written after `state`.
    pub fn begin(mut folder: Writer, scenario: &Scenario, state: &State, clock: Clock) -> Result<Self> {
        folder.begin(scenario, &state.log_lengths)?;
        if !state.log_lengths.contains_key(TENSORBOARD) {
            folder.append_bytes(TENSORBOARD, &tensorboard::header(clock.date()))?;
        }
        let is_done = |step, held_out| (step, held_out) <= (state.step, state.unevaluated.is_none());
        let trace = Trace::open(&folder.path, clock, state.trace_stride, is_done)?;
        Ok(Self { folder, trace, clock })
    }

    pub fn metrics(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        let line = serde_json::Value::from(metrics.to_json());
        info!(target: METRICS_TARGET, run = %self.folder.path.display(), metrics = %line);
        self.folder.append(METRICS, &line)?;
        self.folder.append_bytes(TENSORBOARD, &tensorboard::scalars(self.clock.date(), step, metrics))
    }

    /// Makes them durable, and notes in `state` how far they have got.
    pub fn mark(&self, state: &mut State) -> Result<()> {
        (state.elapsed, state.trace_stride) = (self.clock.now(), self.trace.stride);
        state.log_lengths = self.folder.sync()?;
        Ok(())
    }
}
