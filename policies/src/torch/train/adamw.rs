//! AdamW over master weights in single precision (mixed precision), since bf16 would round small updates away. Each
//! rank holds and updates only its ZeRO shard, and then the ranks all-gather the weights.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use rubrium_actors::{Digests, Optimiser};
use tch::{Kind, Tensor};

use super::checkpoint::CheckpointLayout;
use crate::torch::{
    binding::operators::adamw,
    distributed::ProcessGroup,
    model::{Transformer, WeightFiles},
};

const MOMENTS: [&str; 2] = ["exp_avg.safetensors", "exp_avg_sq.safetensors"];
const STEPS: &str = "steps.txt";

/// Each list follows the model's parameters, and has this rank's shards of them.
pub struct AdamW {
    /// The model's own tensors, where it computes in single precision.
    pub master_weights: Vec<Tensor>,
    pub gradients: Vec<Tensor>,
    pub moments: [Vec<Tensor>; 2],
    pub steps: i32,
    /// The gradients that a rank accumulates in full, and reduce-scatters once an update: the embedding's and the
    /// LM head's, or the adapters', or all of a single process's. The first of `gradients` are views of them.
    pub unsharded: Vec<Tensor>,
}

impl AdamW {
    /// `weights` is where the parameters were read from, if anywhere.
    pub fn new(
        model: &Transformer,
        ranks: &ProcessGroup,
        weights: Option<&WeightFiles>,
        saved: Option<&Path>,
    ) -> Result<Self> {
        let read = |files: &WeightFiles| -> Result<Vec<Tensor>> {
            let all = model.parameters.iter();
            all.map(|(specs, full)| files.read_range(specs, ranks.range(&full.tensor), Kind::Float, model.device))
                .collect()
        };
        let master_weights = match weights {
            Some(weights) if model.kind != Kind::Float => read(weights)?,
            _ => model.tensors().map(|full| ranks.shard(full).to_kind(Kind::Float)).collect(),
        };
        let zeros = || master_weights.iter().map(Tensor::zeros_like).collect();
        let (moments, steps) = match saved {
            Some(folder) => {
                let [first, second] =
                    MOMENTS.map(|name| read(&WeightFiles::open(&WeightFiles::paths(&folder.join(name))?)?));
                ([first?, second?], fs::read_to_string(folder.join(STEPS)).context(STEPS)?.parse().context(STEPS)?)
            }
            None => ([zeros(), zeros()], 0),
        };
        let has_adapters = model.embed_tokens.index.is_none();
        let count =
            if has_adapters || ranks.is_single_process() { master_weights.len() } else { model.stages[0].start };
        let zeros = |full: &Tensor| Tensor::zeros(full.size(), (Kind::Float, model.device));
        let unsharded: Vec<_> = model.tensors().take(count).map(zeros).collect();
        let others = master_weights[count..].iter().map(Tensor::zeros_like);
        let gradients = unsharded.iter().map(|full| ranks.shard(full)).chain(others).collect();
        Ok(Self { gradients, master_weights, moments, steps, unsharded })
    }

    /// Applies and clears the gradients, and returns their norm. If that is not finite, it only clears them.
    pub fn step(&mut self, model: &Transformer, ranks: &ProcessGroup, settings: &Optimiser) -> Result<Option<f64>> {
        let squares: Vec<Tensor> = self.gradients.iter().map(|gradient| gradient.dot(gradient)).collect();
        let norm = ranks.all_reduce_sum([Tensor::stack(&squares, 0).sum(Kind::Double).double_value(&[])])?[0].sqrt();
        if !norm.is_finite() {
            self.gradients.iter_mut().for_each(|gradient| _ = gradient.zero_());
            return Ok(None);
        }
        self.steps += 1;
        let divisor =
            if settings.max_grad_norm > 0.0 { ((norm + 1e-6) / settings.max_grad_norm).max(1.0) } else { 1.0 };
        let [steps, divisor] = [self.steps as f32, divisor as f32].map(|value| Tensor::from(value).to(model.device));
        for (n, full) in model.tensors().enumerate() {
            // As in transformers, norms and biases don't decay.
            let weight_decay = if full.dim() > 1 { settings.weight_decay } else { 0.0 };
            let tensors = [&self.master_weights[n], &self.gradients[n], &self.moments[0][n], &self.moments[1][n]];
            adamw(tensors, &steps, &divisor, Optimiser { weight_decay, ..*settings });
            _ = self.gradients[n].zero_();
            // In single precision these are the same memory, which libtorch doesn't copy.
            ranks.shard(full).copy_(&self.master_weights[n]);
        }
        ranks.all_gather(model.tensors())?;
        model.refresh();
        Ok(Some(norm))
    }

    /// Writes this rank's files of the master weights, which stand for the one file `weights`, and of the rest into
    /// `folder`.
    pub fn save(
        &self,
        layout: &CheckpointLayout,
        ranks: &ProcessGroup,
        weights: &Path,
        folder: &Path,
    ) -> Result<Digests> {
        let [first, second] = [0, 1].map(|n| (folder.join(MOMENTS[n]), &self.moments[n][..]));
        let written = layout.write(&[(weights.into(), &self.master_weights), first, second])?;
        if ranks.rank == 0 {
            fs::write(folder.join(STEPS), self.steps.to_string()).context(STEPS)?;
        }
        Ok(written)
    }
}
