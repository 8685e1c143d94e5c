//! AdamW over master weights in single precision, since bf16 would round small updates away.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use rubrium_actors::{Optimiser, checkpoint::Digests};
use tch::{Kind, Tensor};

use super::save::Layout;
use crate::torch::{
    binding::operators::adamw,
    model::{Transformer, WeightFiles},
    ranks::Ranks,
};

const MOMENTS: [&str; 2] = ["exp_avg.safetensors", "exp_avg_sq.safetensors"];
const STEPS: &str = "steps.txt";

/// Each list follows the model's parameters, and has this rank's shards of them.
pub struct AdamW {
    /// The model's own tensors, where it computes in single precision.
    pub masters: Vec<Tensor>,
    pub gradients: Vec<Tensor>,
    pub moments: [Vec<Tensor>; 2],
    pub steps: i32,
    /// The whole gradients that a rank sums by itself, and sends once in an update: the embedding's and the head's,
    /// or the adapters', or all of a single process's. The first of `gradients` are views of them.
    pub local: Vec<Tensor>,
}

impl AdamW {
    /// `weights` is where the parameters were read from, if anywhere.
    pub fn new(
        model: &Transformer,
        ranks: &Ranks,
        weights: Option<&WeightFiles>,
        saved: Option<&Path>,
    ) -> Result<Self> {
        let read = |files: &WeightFiles| -> Result<Vec<Tensor>> {
            let all = model.parameters.iter();
            all.map(|(parts, whole)| files.read_range(parts, ranks.range(&whole.tensor), Kind::Float, model.device))
                .collect()
        };
        let masters = match weights {
            Some(weights) if model.kind != Kind::Float => read(weights)?,
            _ => model.tensors().map(|whole| ranks.shard(whole).to_kind(Kind::Float)).collect(),
        };
        let zeros = || masters.iter().map(Tensor::zeros_like).collect();
        let (moments, steps) = match saved {
            Some(folder) => {
                let [first, second] =
                    MOMENTS.map(|name| read(&WeightFiles::open(&WeightFiles::paths(&folder.join(name))?)?));
                ([first?, second?], fs::read_to_string(folder.join(STEPS)).context(STEPS)?.parse().context(STEPS)?)
            }
            None => ([zeros(), zeros()], 0),
        };
        let has_adapters = model.embedding.number.is_none();
        let count = if has_adapters || ranks.is_alone() { masters.len() } else { model.stages[0].start };
        let zeros = |whole: &Tensor| Tensor::zeros(whole.size(), (Kind::Float, model.device));
        let local: Vec<_> = model.tensors().take(count).map(zeros).collect();
        let others = masters[count..].iter().map(Tensor::zeros_like);
        let gradients = local.iter().map(|whole| ranks.shard(whole)).chain(others).collect();
        Ok(Self { gradients, masters, moments, steps, local })
    }

    /// Applies and clears the gradients, and returns their norm. If that is not finite, it only clears them.
    pub fn step(&mut self, model: &Transformer, ranks: &Ranks, settings: &Optimiser) -> Result<Option<f64>> {
        let squares: Vec<Tensor> = self.gradients.iter().map(|gradient| gradient.dot(gradient)).collect();
        let norm = ranks.sums([Tensor::stack(&squares, 0).sum(Kind::Double).double_value(&[])])?[0].sqrt();
        if !norm.is_finite() {
            self.gradients.iter_mut().for_each(|gradient| _ = gradient.zero_());
            return Ok(None);
        }
        self.steps += 1;
        let divisor =
            if settings.max_grad_norm > 0.0 { ((norm + 1e-6) / settings.max_grad_norm).max(1.0) } else { 1.0 };
        let [steps, divisor] = [self.steps as f32, divisor as f32].map(|value| Tensor::from(value).to(model.device));
        for (n, whole) in model.tensors().enumerate() {
            // As in transformers, norms and biases don't decay.
            let weight_decay = if whole.dim() > 1 { settings.weight_decay } else { 0.0 };
            let tensors = [&self.masters[n], &self.gradients[n], &self.moments[0][n], &self.moments[1][n]];
            adamw(tensors, &steps, &divisor, Optimiser { weight_decay, ..*settings });
            _ = self.gradients[n].zero_();
            // In single precision these are the same memory, which libtorch doesn't copy.
            ranks.shard(whole).copy_(&self.masters[n]);
        }
        ranks.all_gather(model.tensors())?;
        model.refresh();
        Ok(Some(norm))
    }

    /// Writes this rank's files of the master weights, which stand for the one file `weights`, and of the rest into
    /// `folder`.
    pub fn save(&self, layout: &Layout, ranks: &Ranks, weights: &Path, folder: &Path) -> Result<Digests> {
        let [first, second] = [0, 1].map(|n| (folder.join(MOMENTS[n]), &self.moments[n][..]));
        let written = layout.write(&[(weights.into(), &self.masters), first, second])?;
        if ranks.rank == 0 {
            fs::write(folder.join(STEPS), self.steps.to_string()).context(STEPS)?;
        }
        Ok(written)
    }
}
