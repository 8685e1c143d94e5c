//! AdamW over master weights in single precision, since bf16 would round small updates away.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use rubrium_actors::Optimiser;
use tch::{Kind, Tensor};

use crate::torch::{
    binding::operators::adamw,
    model::{Transformer, WeightFiles, WeightWriter},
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
    /// The whole gradients of the embedding and the head, of which the first of `gradients` are views.
    pub ends: Vec<Tensor>,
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
                let [first, second] = MOMENTS.map(|name| read(&WeightFiles::open(&[folder.join(name)])?));
                ([first?, second?], fs::read_to_string(folder.join(STEPS)).context(STEPS)?.parse().context(STEPS)?)
            }
            None => ([zeros(), zeros()], 0),
        };
        let ends = model.tensors().take(model.stages[0].start);
        let ends: Vec<_> = ends.map(|whole| Tensor::zeros(whole.size(), (Kind::Float, model.device))).collect();
        let others = masters[ends.len()..].iter().map(Tensor::zeros_like);
        let gradients = ends.iter().map(|whole| ranks.shard(whole)).chain(others).collect();
        Ok(Self { gradients, masters, moments, steps, ends })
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
            ranks.refresh(whole)?;
        }
        Ok(Some(norm))
    }

    /// Writes the master weights to the file `weights`, and the rest into `folder`. Rank 0 writes, and the others send
    /// it their shards, a parameter at a time.
    pub fn save(&self, model: &Transformer, ranks: &Ranks, weights: &Path, folder: &Path) -> Result<()> {
        if ranks.rank == 0 {
            fs::create_dir_all(folder)?;
            fs::write(folder.join(STEPS), self.steps.to_string())?;
        }
        let write = |path: &Path, shards: &[Tensor]| {
            let create = || WeightWriter::create(path, model.parameters.iter().map(|(parts, _)| parts));
            let writer = (ranks.rank == 0).then(create).transpose()?;
            model.parameters.iter().zip(shards).try_for_each(|((parts, whole), shard)| {
                let values = ranks.assemble(shard, &whole.tensor)?;
                writer.as_ref().map_or(Ok(()), |writer| writer.write(parts, &values))
            })
        };
        write(weights, &self.masters)?;
        MOMENTS.iter().zip(&self.moments).try_for_each(|(name, moments)| write(&folder.join(name), moments))
    }
}
