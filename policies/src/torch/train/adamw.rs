//! AdamW over master weights in single precision, since bf16 would round small updates away.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use rubrium_actors::Optimiser;
use tch::{Device, Kind, Tensor};

use crate::torch::{
    model::{Transformer, WeightFiles, WeightWriter},
    ranks::Ranks,
};

const MOMENTS: [&str; 2] = ["exp_avg.safetensors", "exp_avg_sq.safetensors"];
const STEPS: &str = "steps.txt";
/// An update is several passes over its values. This many stay in a CPU's cache between them.
const CPU_CHUNK: i64 = 1 << 17;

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
    pub fn new(model: &Transformer, ranks: &Ranks, weights: &WeightFiles, saved: Option<&Path>) -> Result<Self> {
        let read = |files: &WeightFiles| -> Result<Vec<Tensor>> {
            let all = model.parameters.iter();
            all.map(|(parts, whole)| files.read_range(parts, ranks.range(whole), Kind::Float, model.device)).collect()
        };
        let masters = match model.kind {
            Kind::Float => model.parameters.iter().map(|(_, whole)| ranks.shard(whole)).collect(),
            _ => read(weights)?,
        };
        let zeros = || masters.iter().map(Tensor::zeros_like).collect();
        let (moments, steps) = match saved {
            Some(folder) => {
                let [first, second] = MOMENTS.map(|name| read(&WeightFiles::open(&[folder.join(name)])?));
                ([first?, second?], fs::read_to_string(folder.join(STEPS)).context(STEPS)?.parse().context(STEPS)?)
            }
            None => ([zeros(), zeros()], 0),
        };
        let ends = model.parameters[..=model.head_index()].iter();
        let ends: Vec<_> = ends.map(|(_, whole)| Tensor::zeros(whole.size(), (Kind::Float, model.device))).collect();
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
        let Optimiser { learning_rate, betas, epsilon, weight_decay, max_grad_norm, .. } = *settings;
        let clip = if max_grad_norm > 0.0 { (max_grad_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let (first_bias, root_second_bias) =
            (1.0 - betas[0].powi(self.steps), (1.0 - betas[1].powi(self.steps)).sqrt());

        for (n, (_, whole)) in model.parameters.iter().enumerate() {
            // As in transformers, norms and biases don't decay.
            let decay = if whole.dim() > 1 { learning_rate * weight_decay } else { 0.0 };
            let size = if model.device == Device::Cpu { CPU_CHUNK } else { whole.numel() as i64 };
            let tensors =
                [&self.masters[n], &self.gradients[n], &self.moments[0][n], &self.moments[1][n], &ranks.shard(whole)];
            let chunks = tensors.map(|tensor| tensor.split(size, 0));
            for chunk in 0..chunks[0].len() {
                let [mut master, mut scratch, mut first, mut second, mut computed] =
                    chunks.each_ref().map(|all| all[chunk].shallow_clone());
                if clip < 1.0 {
                    scratch *= clip;
                }
                if decay > 0.0 {
                    master *= 1.0 - decay;
                }
                _ = first.lerp_(&scratch, 1.0 - betas[0]);
                _ = second.lerp_(&scratch.square_(), 1.0 - betas[1]).sqrt_out(&scratch);
                scratch += epsilon * root_second_bias;
                scratch /= -learning_rate * root_second_bias / first_bias;
                _ = master.addcdiv_(&first, &scratch);
                _ = scratch.zero_();
                if model.kind != Kind::Float {
                    computed.copy_(&master);
                }
            }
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
                let values = ranks.assemble(shard, whole)?;
                writer.as_ref().map_or(Ok(()), |writer| writer.write(parts, &values))
            })
        };
        write(weights, &self.masters)?;
        MOMENTS.iter().zip(&self.moments).try_for_each(|(name, moments)| write(&folder.join(name), moments))
    }
}
