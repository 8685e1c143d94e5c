//! One optimiser step: micro-batches of prefix trees, forward and backward, into gradients in single precision.

mod adamw;
mod batch;
mod head;

use std::{path::Path, sync::Arc};

use anyhow::Result;
use rubrium_actors::{Metrics, Tokens, Update};
use tch::{Kind, Tensor};

pub use self::adamw::AdamW;
use self::{batch::MicroBatch, head::Head};
use super::{
    grammar::Grammars,
    model::{Transformer, WeightFiles},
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

pub struct Trainer {
    pub optimiser: AdamW,
    pub pass_tokens: usize,
    /// The most logits that exist at once.
    pub head_logits: usize,
}

impl Trainer {
    pub fn new(model: &Transformer, weights: &WeightFiles, saved: Option<&Path>, pass_tokens: usize) -> Result<Self> {
        for (_, tensor) in &model.parameters[model.head_index() + 1..] {
            _ = tensor.set_requires_grad(true);
        }
        let head_logits = Head::most_logits(model);
        Ok(Self { optimiser: AdamW::new(model, weights, saved)?, pass_tokens, head_logits })
    }

    pub fn learn(
        &mut self,
        model: &Transformer,
        grammars: &mut Grammars,
        update: &Update,
        is_on_policy: bool,
    ) -> Result<Metrics> {
        if update.groups.iter().all(Vec::is_empty) {
            return Ok(Metrics::default());
        }
        let mut metrics = self.accumulate(model, grammars, update, is_on_policy)?;
        let norm = self.optimiser.step(model, &update.optimiser);
        metrics.mean("grad_norm", norm);
        metrics.mean("learning_rate", [update.optimiser.learning_rate]);
        metrics.total("skipped_updates", f64::from(norm.is_none()));
        Ok(metrics)
    }

    /// Adds the gradient of the update's loss to the optimiser's.
    pub fn accumulate(
        &mut self,
        model: &Transformer,
        grammars: &mut Grammars,
        update: &Update,
        is_on_policy: bool,
    ) -> Result<Metrics> {
        let mut objective = Objective::new(update, is_on_policy);
        let batches = MicroBatch::pack(objective.trained(), self.pass_tokens);
        for batch in &batches {
            self.backpropagate(model, grammars, batch, &mut objective)?;
        }
        let mut metrics = objective.metrics();
        metrics.total("computed_tokens", batches.iter().map(|batch| batch.tree.len() as f64).sum());
        metrics.total("micro_batches", batches.len() as f64);
        Ok(metrics)
    }

    fn backpropagate(
        &mut self,
        model: &Transformer,
        grammars: &mut Grammars,
        batch: &MicroBatch,
        objective: &mut Objective,
    ) -> Result<()> {
        let tree = &batch.tree;
        // Autograd covers only the layers. At either end, it would make a gradient the size of the whole vocabulary.
        let embedded = model.embed(&tree.tokens).set_requires_grad(true);
        let hidden = tch::with_grad(|| batch.forward(model, &embedded));

        let head = Head::new(model, &hidden, &batch.samples, self.head_logits);
        if objective.needs_sequences() {
            let sequences = batch.samples.iter().zip(head.log_probs(grammars)?);
            sequences.for_each(|(sample, log_probs)| objective.sequence(sample.number, &log_probs));
        }
        let (ends, layers) = self.optimiser.gradients.split_at_mut(model.head_index() + 1);
        let upstream = head.backpropagate(grammars, objective, &mut ends[model.head_index()])?;

        let loss = tch::with_grad(|| (hidden * upstream).sum(Kind::Float));
        let weights = model.parameters[ends.len()..].iter().map(|(_, tensor)| tensor);
        let gradients =
            Tensor::f_run_backward(&[loss], &[&embedded].into_iter().chain(weights).collect::<Vec<_>>(), false, false)?;
        let tokens = Tensor::from_slice(&tree.tokens).to(model.device);
        _ = ends[Transformer::EMBEDDING].index_add_(0, &tokens, &gradients[0].to_kind(Kind::Float));
        layers.iter_mut().zip(&gradients[1..]).for_each(|(sum, gradient)| *sum += gradient);
        Ok(())
    }
}
