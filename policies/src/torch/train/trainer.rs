//! One optimiser step: gradient accumulation, in single precision, over micro-batches of prefix trees.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use anyhow::Result;
use rubrium_actors::{Metrics, Tokens, Update};
use tch::{Kind, Tensor};

use super::{adamw::AdamW, lm_head::ChunkedLmHead, micro_batch::MicroBatch, pass::ForwardPass, rebalance::rebalance};
use crate::{
    objective::Objective,
    torch::{
        distributed::{ProcessGroup, ReduceScatter},
        grammar::Grammars,
        model::{ActivationCache, Limits, Transformer, scaled},
    },
};

/// The log-probability of each output token, by the trainer's own forward pass.
pub fn log_probs(
    model: &Transformer,
    grammars: &mut Grammars,
    samples: &[Arc<Tokens>],
    limits: Limits,
) -> Result<Vec<Vec<f32>>> {
    let mut all = vec![Vec::new(); samples.len()];
    for batch in MicroBatch::pack([samples.iter().map(Arc::as_ref).enumerate().collect()], limits) {
        let found = score(model, grammars, &batch, limits)?;
        batch.samples.iter().zip(found).for_each(|(sample, found)| all[sample.number] = found);
    }
    Ok(all)
}

fn score(model: &Transformer, grammars: &mut Grammars, batch: &MicroBatch, limits: Limits) -> Result<Vec<Vec<f32>>> {
    let hidden = ForwardPass::forward(model, &batch.tree, None).hidden();
    ChunkedLmHead::new(model, &hidden, batch, &ActivationCache::default(), limits.head_logits).log_probs(grammars)
}

/// The model, and what its rollout has left for training.
pub struct RolloutState<'a> {
    pub model: &'a Transformer,
    pub grammars: &'a mut Grammars,
    pub activation_cache: &'a ActivationCache,
    /// Whether the weights are still those that last sampled.
    pub is_on_policy: bool,
}

/// Every rank must make the same calls on its own, whatever samples it has.
pub struct Trainer {
    pub optimiser: AdamW,
    pub ranks: Arc<ProcessGroup>,
    pub limits: Limits,
}

impl Trainer {
    pub fn learn(&mut self, rollout: &mut RolloutState, update: &Update) -> Result<Metrics> {
        // A rank that had nothing to sample can't tell whether the others have sampled.
        let own = [Objective::size(update)[0], rollout.is_on_policy.into(), rollout.activation_cache.held() as f64];
        let [samples, on_policy, cached_tokens] = self.ranks.all_reduce_sum(own)?;
        if samples == 0.0 {
            return Ok(Metrics::default());
        }
        rollout.is_on_policy = on_policy > 0.0;
        // A group that moved would leave behind the forward pass that sampling has made for it.
        let rebalanced = (!self.ranks.is_single_process() && cached_tokens == 0.0)
            .then(|| rebalance(&self.ranks, update))
            .transpose()?;
        let mut metrics = self.accumulate(rollout, rebalanced.as_ref().unwrap_or(update))?;
        let norm = self.optimiser.step(rollout.model, &self.ranks, &update.optimiser)?;
        metrics.mean("grad_norm", norm);
        metrics.mean("learning_rate", [update.optimiser.learning_rate]);
        metrics.total("skipped_updates", f64::from(norm.is_none()));
        Ok(metrics)
    }

    /// Adds the gradient of all the ranks' loss to the optimiser's.
    pub fn accumulate(&mut self, rollout: &mut RolloutState, update: &Update) -> Result<Metrics> {
        let RolloutState { activation_cache, is_on_policy, .. } = *rollout;
        let mut objective =
            Objective::part_of(self.ranks.all_reduce_sum(Objective::size(update))?, update, is_on_policy);
        let mut batches = self.micro_batches(&objective)?;
        for batch in &mut batches {
            batch.sampled = activation_cache.find(batch.tree.hashes.iter().copied()).map(Into::into);
        }
        for batch in &batches {
            // Both halves of a pair are scored before either's backward pass, though they may not fit in one pass.
            let has = |number| batch.samples.iter().any(|sample| sample.number == number);
            if !batch.samples.iter().filter_map(|sample| objective.partner(sample.number)).all(has) {
                let found = score(rollout.model, rollout.grammars, batch, self.limits)?;
                batch.samples.iter().zip(found).for_each(|(sample, found)| objective.sequence(sample.number, &found));
            }
        }
        let tokens: usize = batches.iter().map(|batch| batch.tree.len()).sum();
        let reused: usize = batches.iter().flat_map(|batch| &batch.sampled).map(|places| places.len()).sum();
        let work = self.ranks.all_gather_scalars([batches.len(), tokens, reused].map(|count| count as f64))?;
        for round in 0.. {
            let busy: Vec<bool> = work.iter().map(|[batches, ..]| round < *batches as usize).collect();
            if !busy.contains(&true) {
                break;
            }
            self.backpropagate(rollout, batches.get(round), &busy, &mut objective)?;
        }
        self.ranks.reduce_scatter_in_place(&self.optimiser.unsharded)?;

        objective.merge(&self.ranks.all_gather_scalars(objective.tally())?);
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
        if self.optimiser.unsharded.len() == self.optimiser.gradients.len() {
            return Ok(packed);
        }
        let counts = self.ranks.all_gather_scalars([packed.len() as f64])?;
        let most = counts.into_iter().fold(0.0, |most, [count]| count.max(most));
        Ok(MicroBatch::spread(packed, objective.trained(), self.limits, most as usize))
    }

    /// One micro-batch on each of the ranks that are `busy`. The others only receive their shards of its gradients.
    /// A stage's gradients travel while the next stage's are computed.
    fn backpropagate(
        &mut self,
        rollout: &mut RolloutState,
        batch: Option<&MicroBatch>,
        busy: &[bool],
        objective: &mut Objective,
    ) -> Result<()> {
        let RolloutState { model, activation_cache, .. } = *rollout;
        let mut own = batch.map(|batch| self.forward(rollout, batch, objective)).transpose()?;
        let mut sent = None;
        for (stage, numbers) in model.stages.iter().enumerate().rev() {
            let mut to_send = BTreeMap::new();
            if let Some((pass, grad_output)) = &mut own {
                let unsharded = &self.optimiser.unsharded;
                pass.backward(stage, grad_output, activation_cache, &mut |n, gradient| match unsharded.get(n) {
                    Some(sum) => gradient.add_to(sum),
                    None => _ = to_send.insert(n, gradient.dense()),
                });
            }
            self.receive(sent.take())?;
            if numbers.end > self.optimiser.unsharded.len() {
                let parameters = Vec::from_iter(model.tensors().take(numbers.end).skip(numbers.start));
                let to_send = batch.map(|_| to_send.into_values().collect());
                sent = Some((numbers.clone(), self.ranks.reduce_scatter(&parameters, to_send, busy)?));
            }
        }
        self.receive(sent)?;
        if let (Some(batch), Some((_, grad_output)), Some(embedding)) = (batch, own, model.embed_tokens.index) {
            let tokens = model.indices(batch.tree.tokens.iter().copied());
            let grad_rows = scaled(grad_output.to_kind(Kind::Float), model.config.embedding_scale);
            _ = self.optimiser.unsharded[embedding].index_add_(0, &tokens, &grad_rows);
        }
        Ok(())
    }

    /// Waits for a stage's gradients, and adds this rank's shards of them to its sums.
    fn receive(&mut self, sent: Option<(Range<usize>, ReduceScatter)>) -> Result<()> {
        let Some((numbers, sent)) = sent else { return Ok(()) };
        self.optimiser.gradients[numbers].iter_mut().zip(sent.wait()?).for_each(|(sum, shard)| *sum += shard);
        Ok(())
    }

    /// Goes through the stages, and through the head and back. Also returns the gradient w.r.t. the hidden states.
    fn forward<'a>(
        &mut self,
        rollout: &mut RolloutState<'a>,
        batch: &MicroBatch,
        objective: &mut Objective,
    ) -> Result<(ForwardPass<'a>, Tensor)> {
        let RolloutState { model, activation_cache, ref mut grammars, .. } = *rollout;
        let kept_layers = self.limits.kept_layers(batch.tree.len(), activation_cache.held());
        let pass = match &batch.sampled {
            Some(places) => ForwardPass::cached(model, &batch.tree, activation_cache, places),
            None => ForwardPass::forward(model, &batch.tree, Some(kept_layers)),
        };
        let head = ChunkedLmHead::new(model, &pass.hidden(), batch, activation_cache, self.limits.head_logits);
        if objective.needs_sequences() {
            let sequences = batch.samples.iter().zip(head.log_probs(grammars)?);
            sequences.for_each(|(sample, log_probs)| objective.sequence(sample.number, &log_probs));
        }
        let head_gradient = model.lm_head.index.map(|index| &self.optimiser.unsharded[index]);
        Ok((pass, head.backpropagate(grammars, objective, head_gradient)?))
    }
}
