//! One optimiser step: micro-batches of prefix trees, forward and backward, into gradients in single precision.

mod adamw;
mod batch;
mod head;
mod pass;

use std::{path::Path, sync::Arc};

use anyhow::Result;
use rubrium_actors::{Metrics, Tokens, Update};
use tch::{Kind, Tensor};

pub use self::adamw::AdamW;
use self::{batch::MicroBatch, head::Head, pass::Pass};
use super::{
    grammar::Grammars,
    model::{Transformer, WeightFiles},
    ranks::Ranks,
};
use crate::objective::Objective;

/// The log-probability of each output token, by the trainer's own forward pass.
pub fn log_probs(
    model: &Transformer,
    grammars: &mut Grammars,
    samples: &[Arc<Tokens>],
    pass_tokens: usize,
) -> Result<Vec<Vec<f32>>> {
    let mut all = vec![Vec::new(); samples.len()];
    for batch in MicroBatch::pack([samples.iter().map(Arc::as_ref).enumerate().collect()], pass_tokens) {
        let hidden = batch.forward(model, &model.embed(&batch.tree.tokens));
        let found = Head::new(model, &hidden, &batch.samples, Head::most_logits(model)).log_probs(grammars)?;
        batch.samples.iter().zip(found).for_each(|(sample, found)| all[sample.number] = found);
    }
    Ok(all)
}

/// Every rank must make the same calls on its own, whatever samples it has.
pub struct Trainer {
    pub optimiser: AdamW,
    pub ranks: Arc<Ranks>,
    pub pass_tokens: usize,
    /// The most logits that exist at once.
    pub head_logits: usize,
    /// Whether activations are computed again for the backward pass. If absent, it depends on their size.
    pub recompute: Option<bool>,
}

impl Trainer {
    pub fn new(
        model: &Transformer,
        ranks: Arc<Ranks>,
        weights: &WeightFiles,
        saved: Option<&Path>,
        pass_tokens: usize,
        recompute: Option<bool>,
    ) -> Result<Self> {
        // Autograd covers only the stages. At either end, it would make a gradient the size of the whole vocabulary.
        for (_, tensor) in &model.parameters[model.head_index() + 1..] {
            _ = tensor.set_requires_grad(true);
        }
        let optimiser = AdamW::new(model, &ranks, weights, saved)?;
        Ok(Self { optimiser, ranks, pass_tokens, head_logits: Head::most_logits(model), recompute })
    }

    pub fn learn(
        &mut self,
        model: &Transformer,
        grammars: &mut Grammars,
        update: &Update,
        is_on_policy: bool,
    ) -> Result<Metrics> {
        // A rank that had nothing to sample can't tell whether the others have sampled.
        let [samples, on_policy] = self.ranks.sums([Objective::size(update)[0], is_on_policy.into()])?;
        if samples == 0.0 {
            return Ok(Metrics::default());
        }
        let mut metrics = self.accumulate(model, grammars, update, on_policy > 0.0)?;
        let norm = self.optimiser.step(model, &self.ranks, &update.optimiser)?;
        metrics.mean("grad_norm", norm);
        metrics.mean("learning_rate", [update.optimiser.learning_rate]);
        metrics.total("skipped_updates", f64::from(norm.is_none()));
        Ok(metrics)
    }

    /// Adds the gradient of all the ranks' loss to the optimiser's.
    pub fn accumulate(
        &mut self,
        model: &Transformer,
        grammars: &mut Grammars,
        update: &Update,
        is_on_policy: bool,
    ) -> Result<Metrics> {
        let mut objective = Objective::part_of(self.ranks.sums(Objective::size(update))?, update, is_on_policy);
        let batches = MicroBatch::pack(objective.trained(), self.pass_tokens);
        let tokens: usize = batches.iter().map(|batch| batch.tree.len()).sum();
        let work = self.ranks.figures([batches.len() as f64, tokens as f64])?;
        for round in 0.. {
            let busy: Vec<bool> = work.iter().map(|[batches, _]| round < *batches as usize).collect();
            if !busy.contains(&true) {
                break;
            }
            self.backpropagate(model, grammars, batches.get(round), &busy, &mut objective)?;
        }
        self.optimiser.ends.iter().try_for_each(|whole| self.ranks.hand_over(whole))?;

        objective.merge(&self.ranks.figures(objective.tally())?);
        let mut metrics = objective.metrics();
        for [batches, tokens] in work {
            metrics.total("computed_tokens", tokens);
            metrics.total("micro_batches", batches);
        }
        Ok(metrics)
    }

    /// One micro-batch on each of the ranks that are `busy`. The others only receive their shards of its gradients.
    fn backpropagate(
        &mut self,
        model: &Transformer,
        grammars: &mut Grammars,
        batch: Option<&MicroBatch>,
        busy: &[bool],
        objective: &mut Objective,
    ) -> Result<()> {
        let mut own = batch.map(|batch| self.forward(model, grammars, batch, objective)).transpose()?;
        for stage in model.stages.iter().rev() {
            let gradients = own.as_mut().map(|(pass, upstream)| pass.back(upstream)).transpose()?;
            for n in stage.clone() {
                let gradient = gradients.as_ref().map(|all| &all[n - stage.start]);
                self.ranks.add_shards(&mut self.optimiser.gradients[n], &model.parameters[n].1, gradient, busy)?;
            }
        }
        if let Some((batch, (_, upstream))) = batch.zip(own) {
            let tokens = Tensor::from_slice(&batch.tree.tokens).to(model.device);
            _ = self.optimiser.ends[Transformer::EMBEDDING].index_add_(0, &tokens, &upstream.to_kind(Kind::Float));
        }
        Ok(())
    }

    /// Goes through the stages, and through the head and back. Also returns the gradient by the hidden states.
    fn forward<'a>(
        &mut self,
        model: &'a Transformer,
        grammars: &mut Grammars,
        batch: &MicroBatch,
        objective: &mut Objective,
    ) -> Result<(Pass<'a>, Tensor)> {
        let (pass, hidden) = Pass::forward(model, &batch.tree, self.recompute);
        let head = Head::new(model, &hidden, &batch.samples, self.head_logits);
        if objective.needs_sequences() {
            let sequences = batch.samples.iter().zip(head.log_probs(grammars)?);
            sequences.for_each(|(sample, log_probs)| objective.sequence(sample.number, &log_probs));
        }
        Ok((pass, head.backpropagate(grammars, objective, &mut self.optimiser.ends[model.head_index()])?))
    }
}
