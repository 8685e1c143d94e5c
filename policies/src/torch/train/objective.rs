//! GRPO's clipped objective, a token at a time. No tensors here.

use rubrium_actors::{Metrics, Update};

#[derive(Default)]
pub struct Objective {
    clip: [f64; 2],
    /// All the output tokens of the update, with or without a gradient.
    denominator: f64,
    loss: f64,
    seen: f64,
    clipped: f64,
    gap: f64,
    largest_gap: f64,
}

impl Objective {
    pub fn new(update: &Update) -> Self {
        let tokens: usize = update.groups.iter().flatten().map(|(tokens, _)| tokens.output.len()).sum();
        Self { clip: update.optimiser.clip, denominator: tokens as f64, ..Self::default() }
    }

    /// Adds −min(ratio·A, clip(ratio)·A) to the loss, and returns the loss's derivative by `log_prob`.
    pub fn token(&mut self, log_prob: f32, sampled_log_prob: f32, advantage: f64) -> f32 {
        let difference = f64::from(log_prob) - f64::from(sampled_log_prob);
        let ratio = difference.exp();
        let (plain, bounded) = (ratio * advantage, ratio.clamp(self.clip[0], self.clip[1]) * advantage);
        let is_clipped = bounded < plain;
        self.loss -= plain.min(bounded) / self.denominator;
        self.seen += 1.0;
        self.clipped += f64::from(is_clipped);
        self.gap += difference.abs();
        self.largest_gap = self.largest_gap.max(difference.abs());
        if is_clipped { 0.0 } else { (-plain / self.denominator) as f32 }
    }

    /// Only while the weights are the sampler's is a difference in log-probability a gap between the two.
    pub fn metrics(&self, is_on_policy: bool) -> Metrics {
        let mut metrics = Metrics::default();
        metrics.mean("loss", [self.loss]);
        metrics.share("clip_share", self.clipped, self.seen);
        if is_on_policy && self.seen > 0.0 {
            metrics.share("sampler_gap", self.gap, self.seen);
            metrics.mean("sampler_gap_max", [self.largest_gap]);
        }
        metrics
    }
}
