//! AdamW over master weights in single precision, since bf16 would round small updates away.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use rubrium_actors::Optimiser;
use tch::{Device, Kind, Tensor};

use crate::torch::model::{Transformer, WeightFiles, write_weights};

const MOMENTS: [&str; 2] = ["exp_avg.safetensors", "exp_avg_sq.safetensors"];
const STEPS: &str = "steps.txt";
/// An update is several passes over its values. This many stay in a CPU's cache between them.
const CPU_CHUNK: i64 = 1 << 17;

/// Each list follows the model's parameters.
pub struct AdamW {
    /// The model's own tensors, where it computes in single precision.
    pub masters: Vec<Tensor>,
    pub gradients: Vec<Tensor>,
    pub moments: [Vec<Tensor>; 2],
    pub steps: i32,
}

impl AdamW {
    pub fn new(model: &Transformer, weights: &WeightFiles, saved: Option<&Path>) -> Result<Self> {
        let read = |files: &WeightFiles| -> Result<Vec<Tensor>> {
            model.parameters.iter().map(|(parts, _)| files.read(parts, Kind::Float, model.device)).collect()
        };
        let masters = match model.kind {
            Kind::Float => model.parameters.iter().map(|(_, tensor)| tensor.detach()).collect(),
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
        Ok(Self { gradients: zeros(), masters, moments, steps })
    }

    /// Applies and clears the gradients, and returns their norm. If that is not finite, it only clears them.
    pub fn step(&mut self, model: &Transformer, settings: &Optimiser) -> Option<f64> {
        let squares: Vec<Tensor> =
            self.gradients.iter().map(|gradient| gradient.view(-1).dot(&gradient.view(-1))).collect();
        let norm = Tensor::stack(&squares, 0).sum(Kind::Double).double_value(&[]).sqrt();
        if !norm.is_finite() {
            self.gradients.iter_mut().for_each(|gradient| _ = gradient.zero_());
            return None;
        }
        self.steps += 1;
        let Optimiser { learning_rate, betas, epsilon, weight_decay, max_grad_norm, .. } = *settings;
        let clip = if max_grad_norm > 0.0 { (max_grad_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let (first_bias, root_second_bias) =
            (1.0 - betas[0].powi(self.steps), (1.0 - betas[1].powi(self.steps)).sqrt());

        for (n, (_, computed)) in model.parameters.iter().enumerate() {
            // As in transformers, norms and biases don't decay.
            let decay = if computed.dim() > 1 { learning_rate * weight_decay } else { 0.0 };
            let size = if model.device == Device::Cpu { CPU_CHUNK } else { computed.numel() as i64 };
            let tensors =
                [&self.masters[n], &self.gradients[n], &self.moments[0][n], &self.moments[1][n], &computed.detach()];
            let chunks = tensors.map(|tensor| tensor.view(-1).split(size, 0));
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
        }
        Some(norm)
    }

    /// Writes the master weights to the file `weights`, and the rest into `folder`.
    pub fn save(&self, model: &Transformer, weights: &Path, folder: &Path) -> Result<()> {
        let write = |path: &Path, tensors: &[Tensor]| {
            write_weights(path, model.parameters.iter().map(|(parts, _)| parts).zip(tensors))
        };
        write(weights, &self.masters)?;
        fs::create_dir_all(folder)?;
        MOMENTS.iter().zip(&self.moments).try_for_each(|(name, moments)| write(&folder.join(name), moments))?;
        Ok(fs::write(folder.join(STEPS), self.steps.to_string())?)
    }
}
