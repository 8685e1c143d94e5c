//! The options of a `torch` model in a scenario, and how they become a memory estimate and a loaded policy.

use std::{num::NonZeroUsize, path::Path, rc::Rc, sync::Arc};

use anyhow::Result;
use async_trait::async_trait;
use rubrium_actors::{Declared, Footprint, Load, Policy, PolicySpec, broken};
use serde::Deserialize;
use tch::{Device, Kind};

use super::{
    device::{Compute, DeviceChoice, KernelChoice, Precision, check_support, describe, free_memory},
    distributed::ProcessGroup,
    doctor,
    engine::{MODEL_FOLDER, Setup},
    model::{Lora, MemoryEstimate, ModelFiles, ModelSource, Overrides},
    policy::TorchPolicy,
};
use crate::{TORCH_OPTIONS, text::inspected};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TorchSpec {
    /// A name on the Hugging Face Hub, or a folder.
    weights: String,
    #[serde(default)]
    device: DeviceChoice,
    #[serde(default)]
    dtype: Precision,
    #[serde(default)]
    kernels: KernelChoice,
    /// Quantizes a frozen model on a CPU. Elsewhere it changes nothing, so that an overlay can set it on every model.
    #[serde(default)]
    int8: bool,
    /// The share of the layers that read the prompt of a bare Yes or No.
    verdict_depth: Option<f64>,
    /// Trains adapters, and leaves the model's own weights as they are.
    lora: Option<Lora>,
    /// What its device has for the run's models, if not what is free.
    memory_gb: Option<f64>,
    /// The size of the KV cache.
    cache_tokens: Option<NonZeroUsize>,
    /// The most distinct tokens in one forward pass, unless one sequence alone has more.
    pass_tokens: Option<NonZeroUsize>,
    /// Gradient checkpointing: whether each layer's activations are recomputed for the backward pass, or kept.
    recompute: Option<bool>,
}

impl TorchSpec {
    pub(super) async fn load_among(&self, load: Load<'_>, ranks: Arc<ProcessGroup>) -> Result<TorchPolicy> {
        let (source, estimate) = self.estimate_memory(load, &ranks).await?;
        let compute = estimate.compute;
        self.device.check_among(&*ranks, compute.device)?;
        check_support(compute)?;
        eprintln!("  {} runs on {}", source.base, describe(compute));
        if compute.device.is_cuda() {
            doctor::check(&source, compute)?;
        }
        let files = ModelFiles::fetch(source).await?;
        let chat = Arc::new(files.chat()?);
        let limits = estimate.limits(load.budget);
        let setup = Setup {
            files,
            chat,
            compute,
            limits,
            verdict_depth: self.verdict_depth.unwrap_or(1.0),
            ranks: load.trainable.then_some(ranks),
            checkpoint: load.checkpoint.map(Path::to_owned),
        };
        TorchPolicy::start(setup, load.rescores).await
    }

    /// Reads no weights.
    async fn estimate_memory(&self, load: Load<'_>, ranks: &ProcessGroup) -> Result<(ModelSource, MemoryEstimate)> {
        let compute = self.compute(load, ranks)?;
        let source = match load.checkpoint {
            Some(checkpoint) => ModelSource::in_folder(&checkpoint.join(MODEL_FOLDER), self.lora).await?,
            None => ModelSource::find(&self.weights, load.revision, self.lora).await?,
        };
        let [cache_tokens, pass_tokens] = [self.cache_tokens, self.pass_tokens].map(|tokens| tokens.map(usize::from));
        let overrides = Overrides { cache_tokens, pass_tokens, recompute: self.recompute, max_seq_len: load.longest };
        let size = load.gpus.map_or(ranks.world_size, |gpus| gpus.count.get());
        let estimate = MemoryEstimate::new(&source, compute, load.trainable.then_some(size), overrides);
        Ok((source, estimate))
    }

    fn compute(&self, load: Load<'_>, ranks: &ProcessGroup) -> Result<Compute> {
        let (device, kind) = match self.planned_gpu(load) {
            Some(gpu) if matches!(self.dtype, Precision::Float32) => (gpu, Kind::Float),
            Some(gpu) => (gpu, Kind::BFloat16),
            None => {
                let device = self.device.resolve(ranks.local_rank)?;
                (device, self.dtype.resolve(device))
            }
        };
        // A quantized reference would pull the policy toward its rounding errors.
        let int8 = self.int8 && device == Device::Cpu && !load.trainable && !load.is_reference;
        Ok(Compute { device, kind, kernels: self.kernels, int8 })
    }

    /// Which of the GPUs that are planned for the first rank would take. It need not exist, so nothing may ask it.
    fn planned_gpu(&self, load: Load<'_>) -> Option<Device> {
        load.gpus.and(match self.device {
            DeviceChoice::Cpu => None,
            DeviceChoice::Auto => Some(Device::Cuda(0)),
            DeviceChoice::Cuda(index) => Some(Device::Cuda(index.unwrap_or(0))),
        })
    }
}

#[async_trait(?Send)]
impl PolicySpec for TorchSpec {
    fn declared() -> Declared {
        TORCH_OPTIONS
    }

    fn model_name(&self) -> Option<&str> {
        Some(&self.weights)
    }

    fn problems(&self) -> Vec<String> {
        let numbers = [("memory_gb", self.memory_gb), ("lora.alpha", self.lora.map(Lora::alpha))];
        let bad =
            numbers.into_iter().filter(|(_, number)| number.is_some_and(|number| !number.is_finite() || number <= 0.0));
        let depth = (
            self.verdict_depth.is_none_or(|depth| depth > 0.0 && depth <= 1.0),
            "`verdict_depth` must be above 0 and at most 1",
        );
        bad.map(|(key, _)| format!("`{key}` must be a positive number")).chain(broken([depth])).collect()
    }

    async fn inspect(&self) -> Result<Option<String>> {
        let why = inspected(ModelSource::find(&self.weights, None, self.lora)).await?;
        Ok(why.map(|why| format!("the architecture of {} is unchecked: {why}", self.weights)))
    }

    async fn footprint(&self, load: Load<'_>) -> Result<Option<Footprint>> {
        let ranks = ProcessGroup::current();
        let (source, estimate) = self.estimate_memory(load, &ranks).await?;
        let free = match load.gpus {
            Some(gpus) if estimate.compute.device.is_cuda() => gpus.free,
            Some(gpus) => free_memory(Device::Cpu, gpus.count.get())?,
            None => free_memory(estimate.compute.device, ranks.local_world_size)?,
        };
        let stated = self.memory_gb.map(|gigabytes| (gigabytes * 1e9) as usize);
        Ok(Some(estimate.footprint(&source, free, stated)))
    }

    async fn sizes(&self, load: Load<'_>) -> Result<Vec<(&'static str, usize)>> {
        let limits = self.estimate_memory(load, &ProcessGroup::current()).await?.1.limits(load.budget);
        Ok(vec![("cache_tokens", limits.cache_tokens), ("pass_tokens", limits.pass_tokens)])
    }

    fn trains_across_ranks(&self) -> bool {
        true
    }

    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>> {
        Ok(Rc::new(self.load_among(load, ProcessGroup::current()).await?))
    }
}
