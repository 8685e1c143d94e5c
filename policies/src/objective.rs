//! The losses and their derivatives, a token at a time. No tensors here.

use rubrium_actors::{Kl, Loss, Metrics, Tokens, Update};

struct Sequence<'a> {
    tokens: &'a Tokens,
    advantage: f64,
    /// What each of its tokens' losses is divided by.
    denominator: f64,
    /// GSPO's one ratio for all its tokens.
    ratio: Option<f64>,
    /// For DPO: its log-probability less the reference's.
    log_ratio: f64,
}

pub struct Objective<'a> {
    update: &'a Update,
    /// Whether the weights are still those that drew the samples.
    is_on_policy: bool,
    sequences: Vec<Sequence<'a>>,
    loss: f64,
    seen: f64,
    clipped: f64,
    gap: f64,
    largest_gap: f64,
}

impl<'a> Objective<'a> {
    pub fn new(update: &'a Update, is_on_policy: bool) -> Self {
        Self::part_of(Self::size(update), update, is_on_policy)
    }

    /// How many samples and output tokens it has. Those with no gradient count too.
    pub fn size(update: &Update) -> [f64; 2] {
        let samples = || update.groups.iter().flatten();
        [samples().count(), samples().map(|(tokens, _)| tokens.output.len()).sum()].map(|count| count as f64)
    }

    /// For one rank's part of an update, whose size on all ranks together is given.
    pub fn part_of([count, all_tokens]: [f64; 2], update: &'a Update, is_on_policy: bool) -> Self {
        let is_on_policy = is_on_policy && !update.is_stale;
        let sequences = update.groups.iter().flatten().map(|(tokens, advantage)| {
            let denominator = match update.loss {
                Loss::Dapo | Loss::CrossEntropy => all_tokens,
                Loss::Grpo | Loss::Gspo => count * tokens.output.len() as f64,
                Loss::Dpo => count / 2.0,
                Loss::DrGrpo { length } => count * length as f64,
            };
            // GSPO's clip range is so narrow that bf16's rounding alone would leave it, so 1 is not measured.
            let ratio = (update.loss == Loss::Gspo && is_on_policy).then_some(1.0);
            Sequence { tokens, advantage: *advantage, denominator, ratio, log_ratio: f64::NAN }
        });
        let sequences = sequences.collect();
        Self { update, is_on_policy, sequences, loss: 0.0, seen: 0.0, clipped: 0.0, gap: 0.0, largest_gap: 0.0 }
    }

    /// The numbered samples that have a gradient, in their groups.
    pub fn trained(&self) -> Vec<Vec<(usize, &'a Tokens)>> {
        let mut sequences = self.sequences.iter().enumerate();
        let group = |size: usize| {
            let trained = sequences.by_ref().take(size);
            let trained = trained.filter(|(_, sequence)| sequence.advantage != 0.0 || self.update.kl.is_some());
            trained.map(|(number, sequence)| (number, sequence.tokens)).collect()
        };
        self.update.groups.iter().map(Vec::len).map(group).collect()
    }

    /// Whether [`Self::sequence`] must see each sample before [`Self::token`] sees any of its tokens.
    pub fn needs_sequences(&self) -> bool {
        self.update.loss == Loss::Dpo || (self.update.loss == Loss::Gspo && !self.is_on_policy)
    }

    /// Another sample that [`Self::sequence`] must then have seen too.
    pub fn partner(&self, number: usize) -> Option<usize> {
        (self.update.loss == Loss::Dpo).then_some(number ^ 1)
    }

    pub fn sequence(&mut self, number: usize, log_probs: &[f32]) {
        let sequence = &mut self.sequences[number];
        if let (Loss::Dpo, Some(kl)) = (self.update.loss, &self.update.kl) {
            sequence.log_ratio =
                log_probs.iter().zip(&kl.reference[number]).map(|(own, reference)| f64::from(own - reference)).sum();
            return;
        }
        let differences = log_probs.iter().zip(&sequence.tokens.log_probs).map(|(new, old)| f64::from(new - old));
        sequence.ratio = Some((differences.sum::<f64>() / log_probs.len() as f64).exp());
    }

    /// Adds a token's loss, and returns the whole loss's derivative by `log_prob`.
    pub fn token(&mut self, number: usize, position: usize, log_prob: f32) -> f32 {
        let Sequence { tokens, advantage, denominator, ratio, .. } = self.sequences[number];
        if let (Loss::Dpo, Some(Kl { weight: beta, .. })) = (self.update.loss, &self.update.kl) {
            let margin = beta * (self.sequences[number & !1].log_ratio - self.sequences[number | 1].log_ratio);
            if number.is_multiple_of(2) && position == 0 {
                // −log σ, in the form that can't overflow.
                self.loss += ((-margin).max(0.0) + (-margin.abs()).exp().ln_1p()) / denominator;
            }
            return (-advantage * beta / (1.0 + margin.exp()) / denominator) as f32;
        }
        if self.update.loss == Loss::CrossEntropy {
            self.loss -= f64::from(log_prob) / denominator;
            return (-1.0 / denominator) as f32;
        }
        let difference = f64::from(log_prob) - f64::from(tokens.log_probs[position]);
        // Through a sequence's ratio each token has 1/length of the derivative of `length` equal terms.
        let (ratio, [low, high]) = (ratio.unwrap_or(difference.exp()), self.update.optimiser.clip);
        let (plain, bounded) = (ratio * advantage, ratio.clamp(low, high) * advantage);
        let is_clipped = bounded < plain;
        let (mut loss, mut slope) = (-plain.min(bounded), if is_clipped { 0.0 } else { -plain });
        if let Some(kl) = &self.update.kl {
            let reference = kl.reference[number][position];
            let (estimate, log_ratio) = (Kl::estimate(log_prob, reference), f64::from(log_prob - reference));
            let (term, derivative) = match kl.bias_correction {
                true => (difference.exp() * estimate, difference.exp() * log_ratio),
                false => (estimate, -(-log_ratio).exp_m1()),
            };
            loss += kl.weight * term;
            slope += kl.weight * derivative;
        }
        self.loss += loss / denominator;
        self.seen += 1.0;
        self.clipped += f64::from(is_clipped);
        self.gap += difference.abs();
        self.largest_gap = self.largest_gap.max(difference.abs());
        (slope / denominator) as f32
    }

    /// What it has seen so far.
    pub fn tally(&self) -> [f64; 5] {
        [self.loss, self.seen, self.clipped, self.gap, self.largest_gap]
    }

    /// Takes the tallies of all the parts, its own among them, in place of its own.
    pub fn merge(&mut self, tallies: &[[f64; 5]]) {
        let column = |n: usize| tallies.iter().map(move |tally| tally[n]);
        [self.loss, self.seen, self.clipped, self.gap] = std::array::from_fn(|n| column(n).sum());
        self.largest_gap = column(4).fold(0.0, f64::max);
    }

    pub fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        metrics.mean("loss", [self.loss]);
        metrics.share("clip_share", self.clipped, self.seen);
        // Only while the weights are the sampler's is a difference in log-probability a gap between the two.
        if self.is_on_policy && self.seen > 0.0 {
            metrics.share("sampler_gap", self.gap, self.seen);
            metrics.mean("sampler_gap_max", [self.largest_gap]);
        }
        metrics
    }
}

#[cfg(test)]
mod tests {
    use rubrium_actors::Optimiser;

    use super::*;

    #[test]
    fn a_stale_updates_ratio_is_measured_and_not_taken_for_one() {
        let optimiser = Optimiser {
            learning_rate: 0.0,
            betas: [0.0; 2],
            epsilon: 1.0,
            weight_decay: 0.0,
            max_grad_norm: 0.0,
            clip: [0.8, 1.2],
        };
        for is_stale in [false, true] {
            let update = Update { loss: Loss::Gspo, is_stale, ..Update::new(Vec::new(), optimiser) };
            assert_eq!(Objective::new(&update, true).needs_sequences(), is_stale);
        }
    }
}
