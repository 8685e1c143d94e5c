//! Which checkpoint is the best.

use anyhow::{Result, ensure};

use super::{Checkpoints, State};
use crate::{run_folder::Reader, scenario::Eval};

impl State {
    /// Takes a trained step as the best if it beats the one so far, and returns whether it did.
    pub(crate) fn offer_best(&mut self, eval: &Eval, step: u64, value: f64) -> bool {
        let is_best = step > 0 && value.is_finite() && self.best.is_none_or(|(_, best)| eval.best.prefers(value, best));
        self.best = if is_best { Some((step, value)) } else { self.best };
        is_best
    }

    /// For a run that is resumed with another metric. Only the checkpoints that it still has can be chosen.
    pub(crate) fn choose_best_anew(&mut self, eval: &Eval, checkpoints: &Checkpoints, run: Reader) -> Result<()> {
        let (steps, mut evaluated) = (checkpoints.steps(), Vec::new());
        run.for_each_step(|step| {
            if step.number > 0 && steps.contains(&step.number) && step.metrics.contains_key("eval/score") {
                evaluated.push(step);
            }
        })?;
        self.best = None;
        for step in &evaluated {
            step.metrics.get(&eval.best.metric).map(|&value| self.offer_best(eval, step.number, value));
        }
        if let Some(last) = evaluated.last() {
            ensure!(self.best.is_some(), eval.best.unknown(last.metrics.keys().map(String::as_str)));
        }
        Ok(())
    }
}
