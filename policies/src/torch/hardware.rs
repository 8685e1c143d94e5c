//! Chooses the device and the compute type, and finds how much memory is free.

use std::{fs, path::Path, sync::LazyLock};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sysinfo::System;
use tch::{Cuda, Device, Kind, Tensor};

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
        // Counted whatever the choice, since libtorch looks for its CUDA library only once.
        let gpus = count_gpus();
        // Slurm may show each rank only its own GPU.
        let own = local_rank % gpus.max(1);
        match self {
            Self::Auto if gpus > 0 => Ok(Device::Cuda(own)),
            Self::Auto | Self::Cpu => Ok(Device::Cpu),
            Self::Cuda(index) => {
                let index = index.unwrap_or(own);
                ensure!(index < gpus, "`device` asks for cuda:{index}, but libtorch finds {gpus} CUDA devices");
                Ok(Device::Cuda(index))
            }
        }
    }
}

/// The linker drops libtorch's CUDA library, which nothing refers to, so it is loaded here where a driver is.
fn count_gpus() -> usize {
    if ["/dev/nvidiactl", "/dev/dxg"].iter().any(|driver| Path::new(driver).exists()) {
        // SAFETY: the name is a C string, and the handle is never closed.
        unsafe { libc::dlopen(c"libtorch_cuda.so".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    }
    Cuda::device_count() as usize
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
            Self::Auto if device.is_cuda() || cpu_has_bf16() => Kind::BFloat16,
            Self::Auto | Self::Float32 => Kind::Float,
        }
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
