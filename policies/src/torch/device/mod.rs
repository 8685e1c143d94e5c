//! The hardware: chooses the device and the dtype, readies a thread to compute, and finds how much memory is free.

mod allocator;
pub mod gpus;
#[cfg(test)]
mod tests;

use std::{fs, sync::LazyLock, thread};

use anyhow::{Context, Result, bail, ensure};
use rubrium_actors::Peers;
use serde::Deserialize;
use sysinfo::System;
use tch::{Device, Kind, Tensor};

pub use self::allocator::{install_allocator, keep_freed_memory};
use self::{
    allocator::return_freed_memory,
    gpus::{Gpu, Gpus},
};
use super::binding::cuda;

/// Where a model runs, in which dtype, and on which kernels.
#[derive(Clone, Copy)]
pub struct Compute {
    pub device: Device,
    pub kind: Kind,
    pub kernels: KernelChoice,
    /// Whether the layers' projections are quantized.
    pub int8: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KernelChoice {
    #[default]
    Auto,
    /// What a GPU runs, on any device.
    Libtorch,
}

impl KernelChoice {
    /// Whether they are Rubrium's own fused kernels for the CPU.
    pub fn is_fused(self, device: Device) -> bool {
        (self, device) == (Self::Auto, Device::Cpu)
    }
}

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
        // Detected whatever the choice, since another model may want a GPU after this one has used libtorch.
        self.among(gpus::detect(), local_rank)
    }

    fn among(self, detected: Result<&Gpus>, local_rank: usize) -> Result<Device> {
        let index = match self {
            Self::Cpu => return Ok(Device::Cpu),
            Self::Auto => None,
            Self::Cuda(index) => index,
        };
        let asked = index.map_or("a GPU".into(), |index| format!("cuda:{index}"));
        let found = detected.context("this machine's GPUs can't be used (`device = \"cpu\"` does without them)")?;
        let all = match found {
            Gpus::Found(all) => all,
            Gpus::Absent(_) if matches!(self, Self::Auto) => return Ok(Device::Cpu),
            Gpus::Absent(reason) => bail!("`device` asks for {asked}, but {reason}"),
        };
        // Slurm may show each rank only its own GPU. Ranks that do end up on the same one are refused later.
        let index = index.unwrap_or(local_rank % all.len());
        ensure!(index < all.len(), "`device` asks for {asked}, but the last GPU is cuda:{}", all.len() - 1);
        Ok(Device::Cuda(index))
    }

    /// Where each rank takes its own device, refuses two on one GPU, and one on a CPU among others on GPUs.
    pub fn check_among(self, peers: &dyn Peers, device: Device) -> Result<()> {
        if !matches!(self, Self::Auto | Self::Cuda(None)) {
            return Ok(());
        }
        check_distinct(&peers.all_gather_object(gpu(device).map_or(&[], |gpu| &gpu.uuid))?)
    }
}

/// Takes each rank's GPU's UUID, which is empty for a CPU.
fn check_distinct(uuids: &[Vec<u8>]) -> Result<()> {
    for (rank, uuid) in uuids.iter().enumerate() {
        let (without, with) = if uuid.is_empty() { (rank, 0) } else { (0, rank) };
        ensure!(uuid.is_empty() == uuids[0].is_empty(), "rank {without} finds no GPU, though rank {with} has one");
        if let Some(other) = uuids[..rank].iter().position(|other| other == uuid && !uuid.is_empty()) {
            bail!("ranks {other} and {rank} have the same GPU; start one process for each GPU");
        }
    }
    Ok(())
}

fn gpu(device: Device) -> Option<&'static Gpu> {
    if let Device::Cuda(index) = device { gpus::get(index) } else { None }
}

/// Such as "the CPU, in float32".
pub fn describe(Compute { device, kind, int8, .. }: Compute) -> String {
    let kind = if kind == Kind::Float { "float32" } else { "bfloat16" };
    match (device, gpu(device)) {
        (Device::Cuda(index), Some(gpu)) => format!("cuda:{index}, {gpu}, in {kind}"),
        _ if int8 => format!("the CPU, in int8 and {kind}"),
        _ => format!("the CPU, in {kind}"),
    }
}

pub fn check_support(compute: Compute) -> Result<()> {
    gpu(compute.device).map_or(Ok(()), |gpu| gpu.check_support(compute.kind))
}

/// Readies this thread to compute on a device. The backward pass is written out, so autograd is turned off for good.
pub fn init_compute_thread(device: Device) -> Result<()> {
    // libtorch counts the machine's cores, even where a container grants fewer.
    let granted = thread::available_parallelism().map_or(1, usize::from);
    tch::set_num_threads(tch::get_num_threads().min(granted as i32));
    if let Device::Cuda(gpu) = device {
        cuda::use_own_stream(gpu)?;
    }
    std::mem::forget(tch::no_grad_guard());
    Ok(())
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
    gpu(device).map_or_else(cpu_has_bf16, Gpu::has_bf16)
}

pub fn cpu_has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Intel's matrix unit, which libtorch uses and Rubrium's own kernels don't.
pub fn cpu_has_amx() -> bool {
    // Rust can't yet ask for it by name. The answer is the machine's, and each bf16 matmul asks, so it is cached.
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
