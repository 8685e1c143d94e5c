//! One optimiser step: micro-batches of prefix trees, forward and backward, into gradients in single precision.

mod adamw;
mod batch;
mod deal;
mod head;
mod pass;
mod save;

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use anyhow::Result;
use rubrium_actors::{Metrics, Tokens, Update};
use tch::{Kind, Tensor};

pub use self::{adamw::AdamW, batch::MicroBatch, pass::Pass, save::Layout};
use self::{deal::deal, head::Head};
use super::{
    grammar::Grammars,
    memory::Limits,
    model::Transformer,
    ranks::{Ranks, ReduceScatter},
    trail::Trail,
};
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
        let own = [Objective::size(update)[0], sampler.is_on_policy.into(), sampler.trail.held() as f64];
        let [samples, on_policy, in_trails] = self.ranks.sums(own)?;
        if samples == 0.0 {
            return Ok(Metrics::default());
        }
        sampler.is_on_policy = on_policy > 0.0;
        // A group that moved would leave behind the forward pass that sampling has made for it.
        let dealt = (!self.ranks.is_alone() && in_trails == 0.0).then(|| deal(&self.ranks, update)).transpose()?;
        let mut metrics = self.accumulate(sampler, dealt.as_ref().unwrap_or(update))?;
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
        let mut batches = self.micro_batches(&objective)?;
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
        self.ranks.reduce_scatter_in_place(&self.optimiser.local)?;

        objective.merge(&self.ranks.figures(objective.tally())?);
        let mut metrics = objective.metrics();
        for [batches, tokens, reused] in work {
            metrics.total("reused_tokens", reused);
            metrics.total("computed_tokens", tokens);
            metrics.total("micro_batches", batches);
        }
        Ok(metrics)
    }

    /// Ranks that send each layer's gradient go in step, so they even their micro-batches out.
    fn micro_batches<'a>(&self, objective: &Objective<'a>) -> Result<Vec<MicroBatch<'a>>> {
        let packed = MicroBatch::pack(objective.trained(), self.limits);
        if self.optimiser.local.len() == self.optimiser.gradients.len() {
            return Ok(packed);
        }
        let most = self.ranks.figures([packed.len() as f64])?.into_iter().fold(0.0, |most, [count]| count.max(most));
        Ok(MicroBatch::spread(packed, objective.trained(), self.limits, most as usize))
    }

    /// One micro-batch on each of the ranks that are `busy`. The others only receive their shards of its gradients.
    /// A stage's gradients travel while the next stage's are computed.
    fn backpropagate(
        &mut self,
        sampler: &mut Sampler,
        batch: Option<&MicroBatch>,
        busy: &[bool],
        objective: &mut Objective,
    ) -> Result<()> {
        let Sampler { model, trail, .. } = *sampler;
        let mut own = batch.map(|batch| self.forward(sampler, batch, objective)).transpose()?;
        let mut sent = None;
        for (stage, numbers) in model.stages.iter().enumerate().rev() {
            let mut to_send = BTreeMap::new();
            if let Some((pass, upstream)) = &mut own {
                pass.back(stage, upstream, trail, &mut |n, gradient| match self.optimiser.local.get(n) {
                    Some(sum) => gradient.add_to(sum),
                    None => _ = to_send.insert(n, gradient.whole()),
                });
            }
            self.receive(sent.take())?;
            if numbers.end > self.optimiser.local.len() {
                let parameters = Vec::from_iter(model.tensors().take(numbers.end).skip(numbers.start));
                let to_send = batch.map(|_| to_send.into_values().collect());
                sent = Some((numbers.clone(), self.ranks.reduce_scatter(&parameters, to_send, busy)?));
            }
        }
        self.receive(sent)?;
        if let (Some(batch), Some((_, upstream)), Some(embedding)) = (batch, own, model.embedding.number) {
            let tokens = model.indices(batch.tree.tokens.iter().copied());
            _ = self.optimiser.local[embedding].index_add_(0, &tokens, &upstream.to_kind(Kind::Float));
        }
        Ok(())
    }

    /// Waits for a stage's gradients, and adds this rank's shards of them to its sums.
    fn receive(&mut self, sent: Option<(Range<usize>, ReduceScatter)>) -> Result<()> {
        let Some((numbers, sent)) = sent else { return Ok(()) };
        self.optimiser.gradients[numbers].iter_mut().zip(sent.wait()?).for_each(|(sum, shard)| *sum += shard);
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
        let head_gradient = model.head.number.map(|number| &self.optimiser.local[number]);
        Ok((pass, head.backpropagate(grammars, objective, head_gradient)?))
    }
}
