//! One optimiser step: micro-batches of prefix trees, forward and backward, into gradients in single precision.

mod adamw;
mod batch;
mod head;
mod pass;

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use rubrium_actors::{Metrics, Tokens, Update};
use tch::{Kind, Tensor};

pub use self::{adamw::AdamW, pass::Pass};
use self::{batch::MicroBatch, head::Head};
use super::{grammar::Grammars, memory::Limits, model::Transformer, ranks::Ranks, trail::Trail};
use crate::objective::Objective;

/// The log-probability of each output token, by the trainer's own forward pass.
pub fn log_probs(
    model: &Transformer,
    grammars: &mut Grammars,
    samples: &[Arc<Tokens>],
    limits: Limits,
) -> Result<Vec<Vec<f32>>> {
    let mut all = vec![Vec::new(); samples.len()];
    for batch in MicroBatch::pack([samples.iter().map(Arc::as_ref).enumerate().collect()], limits) {
        let hidden = Pass::forward(model, &batch.tree, None).hidden();
        let found = Head::new(model, &hidden, &batch, &Trail::default(), limits.head_logits).log_probs(grammars)?;
        batch.samples.iter().zip(found).for_each(|(sample, found)| all[sample.number] = found);
    }
    Ok(all)
}

/// The model, and what its sampling has left.
pub struct Sampler<'a> {
    pub model: &'a Transformer,
    pub grammars: &'a mut Grammars,
    pub trail: &'a Trail,
    /// Whether the weights are still those that last sampled.
    pub is_on_policy: bool,
}

/// Every rank must make the same calls on its own, whatever samples it has.
pub struct Trainer {
    pub optimiser: AdamW,
    pub ranks: Arc<Ranks>,
    pub limits: Limits,
}

impl Trainer {
    pub fn learn(&mut self, sampler: &mut Sampler, update: &Update) -> Result<Metrics> {
        // A rank that had nothing to sample can't tell whether the others have sampled.
        let [samples, on_policy] = self.ranks.sums([Objective::size(update)[0], sampler.is_on_policy.into()])?;
        if samples == 0.0 {
            return Ok(Metrics::default());
        }
        sampler.is_on_policy = on_policy > 0.0;
        let mut metrics = self.accumulate(sampler, update)?;
        let norm = self.optimiser.step(sampler.model, &self.ranks, &update.optimiser)?;
        metrics.mean("grad_norm", norm);
        metrics.mean("learning_rate", [update.optimiser.learning_rate]);
        metrics.total("skipped_updates", f64::from(norm.is_none()));
        Ok(metrics)
    }

    /// Adds the gradient of all the ranks' loss to the optimiser's.
    pub fn accumulate(&mut self, sampler: &mut Sampler, update: &Update) -> Result<Metrics> {
        let Sampler { trail, is_on_policy, .. } = *sampler;
        let mut objective = Objective::part_of(self.ranks.sums(Objective::size(update))?, update, is_on_policy);
        let mut batches = MicroBatch::pack(objective.trained(), self.limits);
        for batch in &mut batches {
            batch.sampled = trail.find(batch.tree.digests.iter().copied()).map(Into::into);
        }
        let tokens: usize = batches.iter().map(|batch| batch.tree.len()).sum();
        let reused: usize = batches.iter().flat_map(|batch| &batch.sampled).map(|places| places.len()).sum();
        let work = self.ranks.figures([batches.len(), tokens, reused].map(|count| count as f64))?;
        for round in 0.. {
            let busy: Vec<bool> = work.iter().map(|[batches, ..]| round < *batches as usize).collect();
            if !busy.contains(&true) {
                break;
            }
            self.backpropagate(sampler, batches.get(round), &busy, &mut objective)?;
        }
        self.optimiser.ends.iter().try_for_each(|whole| self.ranks.hand_over(whole))?;

        objective.merge(&self.ranks.figures(objective.tally())?);
        let mut metrics = objective.metrics();
        for [batches, tokens, reused] in work {
            metrics.total("reused_tokens", reused);
            metrics.total("computed_tokens", tokens);
            metrics.total("micro_batches", batches);
        }
        Ok(metrics)
    }

    /// One micro-batch on each of the ranks that are `busy`. The others only receive their shards of its gradients.
    fn backpropagate(
        &mut self,
        sampler: &mut Sampler,
        batch: Option<&MicroBatch>,
        busy: &[bool],
        objective: &mut Objective,
    ) -> Result<()> {
        let Sampler { model, trail, .. } = *sampler;
        let mut own = batch.map(|batch| self.forward(sampler, batch, objective)).transpose()?;
        for (stage, numbers) in model.stages.iter().enumerate().rev() {
            let (sums, mut shared) = (&mut self.optimiser.gradients, HashMap::new());
            if let Some((pass, upstream)) = &mut own {
                pass.back(stage, upstream, trail, &mut |n, gradient| match self.ranks.size {
                    1 => gradient.add_to(&sums[n]),
                    _ => _ = shared.insert(n, gradient.whole()),
                });
            }
            for n in numbers.clone().filter(|_| self.ranks.size > 1) {
                self.ranks.add_shards(&mut sums[n], &model.parameters[n].1.tensor, shared.get(&n), busy)?;
            }
        }
        if let (Some(batch), Some((_, upstream)), Some(embedding)) = (batch, own, model.embedding.number) {
            let tokens = model.indices(batch.tree.tokens.iter().copied());
            _ = self.optimiser.ends[embedding].index_add_(0, &tokens, &upstream.to_kind(Kind::Float));
        }
        Ok(())
    }

    /// Goes through the stages, and through the head and back. Also returns the gradient by the hidden states.
    fn forward<'a>(
        &mut self,
        sampler: &mut Sampler<'a>,
        batch: &MicroBatch,
        objective: &mut Objective,
    ) -> Result<(Pass<'a>, Tensor)> {
        let Sampler { model, trail, ref mut grammars, .. } = *sampler;
        let pass = match &batch.sampled {
            Some(places) => Pass::sampled(model, &batch.tree, trail, places),
            None => Pass::forward(model, &batch.tree, Some(self.limits.kept_layers(batch.tree.len(), trail.held()))),
        };
        let head = Head::new(model, &pass.hidden(), batch, trail, self.limits.head_logits);
        if objective.needs_sequences() {
            let sequences = batch.samples.iter().zip(head.log_probs(grammars)?);
            sequences.for_each(|(sample, log_probs)| objective.sequence(sample.number, &log_probs));
        }
        let head_gradient = model.head.number.map(|number| &self.optimiser.ends[number]);
        Ok((pass, head.backpropagate(grammars, objective, head_gradient)?))
    }
}
