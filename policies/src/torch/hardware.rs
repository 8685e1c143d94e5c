//! Chooses the device and the compute type, finds how much memory is free, and tunes the allocator.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sysinfo::System;
use tch::{Cuda, Device, Kind, Tensor};

use super::binding::cuda;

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

/// In bytes, after giving back what an earlier phase's models have left with the allocators.
pub fn free_memory(device: Device) -> Result<usize> {
    if let Device::Cuda(gpu) = device {
        // The first tensor starts CUDA, which itself takes memory.
        drop(Tensor::f_empty([1], (Kind::Float, device))?);
        cuda::empty_cache()?;
        return cuda::free_memory(gpu);
    }
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain integer and has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
    Ok(available())
}

fn available() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let granted = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(granted) as usize
}

/// Makes glibc reuse freed tensors' memory instead of returning it and faulting it in again. It affects the whole
/// process, and must be called before any thread starts.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (option, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1)] {
        // SAFETY: mallopt takes plain integers and has no preconditions.
        unsafe { libc::mallopt(option, value) };
    }
}

/// Stretches the heap and asks for huge pages in it, without touching any. With small pages, a CPU that streams
/// weights spends much of its time finding them. It lasts only after [`keep_freed_memory`].
pub fn use_huge_pages() {
    const PAGE: usize = 4096;
    let bytes = available().min(32 << 30) / PAGE * PAGE;
    // SAFETY: the advice is for memory that is ours at the time, and changes no contents. Null may be freed.
    unsafe {
        let stretch = std::hint::black_box(libc::aligned_alloc(PAGE, bytes));
        if !stretch.is_null() {
            libc::madvise(stretch, bytes, libc::MADV_HUGEPAGE);
        }
        libc::free(stretch);
    }
}
