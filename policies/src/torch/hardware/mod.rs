//! Chooses the device and the compute type, and finds how much memory is free.

pub mod gpus;

use std::{fs, sync::LazyLock};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use sysinfo::System;
use tch::{Device, Kind, Tensor};

use self::gpus::Gpus;
use super::{allocator::return_freed_memory, binding::cuda};

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    /// With no number, the GPU of this rank.
    Cuda(Option<usize>),
}

impl TryFrom<String> for DeviceChoice {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        Ok(match name.as_str() {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda(None),
            _ => Self::Cuda(Some(
                name.strip_prefix("cuda:").and_then(|n| n.parse().ok()).context("must be auto, cpu, cuda or cuda:N")?,
            )),
        })
    }
}

impl DeviceChoice {
    pub fn resolve(self, local_rank: usize) -> Result<Device> {
        // Surveyed whatever the choice, since another model may want a GPU after this one has used libtorch.
        self.among(gpus::survey(), local_rank)
    }

    fn among(self, survey: Result<&Gpus>, local_rank: usize) -> Result<Device> {
        let index = match self {
            Self::Cpu => return Ok(Device::Cpu),
            Self::Auto => None,
            Self::Cuda(index) => index,
        };
        let asked = index.map_or("a GPU".into(), |index| format!("cuda:{index}"));
        let found = survey.context("this machine's GPUs can't be used (`device = \"cpu\"` does without them)")?;
        let all = match found {
            Gpus::Found(all) => all,
            Gpus::Absent(_) if matches!(self, Self::Auto) => return Ok(Device::Cpu),
            Gpus::Absent(reason) => bail!("`device` asks for {asked}, but {reason}"),
        };
        // Slurm may show each rank only its own GPU. Ranks that do end up on the same one are refused later.
        let index = index.unwrap_or(local_rank % all.len());
        let gpu =
            all.get(index).with_context(|| format!("`device` asks for {asked}, but there are {} GPUs", all.len()))?;
        gpu.check_age().map(|()| Device::Cuda(index))
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Auto,
    Float32,
    Bfloat16,
}

impl Precision {
    pub fn resolve(self, device: Device) -> Kind {
        match self {
            Self::Bfloat16 => Kind::BFloat16,
            Self::Auto if has_bf16(device) => Kind::BFloat16,
            Self::Auto | Self::Float32 => Kind::Float,
        }
    }
}

fn has_bf16(device: Device) -> bool {
    match device {
        Device::Cuda(index) => gpus::get(index).is_some_and(gpus::Gpu::has_bf16),
        _ => cpu_has_bf16(),
    }
}

pub fn cpu_has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Intel's matrix unit, which libtorch uses and Rubrium's own kernels don't.
pub fn cpu_has_amx() -> bool {
    // Rust can't yet ask for it by name.
    static HAS: LazyLock<bool> =
        LazyLock::new(|| fs::read_to_string("/proc/cpuinfo").is_ok_and(|info| info.contains("amx_bf16")));
    *HAS
}

/// In bytes, after giving back what an earlier phase's models have left with the allocators.
/// The ranks on a machine share its CPU's equally.
pub fn free_memory(device: Device, local_ranks: usize) -> Result<usize> {
    if let Device::Cuda(gpu) = device {
        // The first tensor starts CUDA, which itself takes memory.
        drop(Tensor::f_empty([1], (Kind::Float, device))?);
        cuda::empty_cache()?;
        return cuda::free_memory(gpu);
    }
    return_freed_memory();
    let mut system = System::new()?;
    system.refresh_memory();
    let granted = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(system.available_memory().min(granted) as usize / local_ranks)
}
