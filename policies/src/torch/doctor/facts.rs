//! What the torch policy finds on this machine.

use std::thread;

use anyhow::Result;
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts, sys::nvrtcVersion};

use crate::torch::{
    binding::{cuda, libtorch_version},
    device::{
        self,
        gpus::{self, Gpus, dotted},
    },
};

/// Each has a name. An error is something that would stop a run on this machine.
pub fn facts() -> Vec<(&'static str, Result<String>)> {
    let detected = gpus::detect();
    let needs_cuda = !matches!(detected, Ok(Gpus::Absent(_)));
    let excused = |fact: Result<String>| {
        fact.or_else(|error| if needs_cuda { Err(error) } else { Ok(format!("none: {error:#}")) })
    };
    let driver = gpus::driver_version().map_or("none".into(), |version| format!("runs CUDA up to {}", dotted(version)));
    let found = detected.map(|found| match found {
        Gpus::Found(all) => all.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "),
        Gpus::Absent(reason) => format!("none: {reason}"),
    });
    let nccl = |[_, version]: [i32; 2]| format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100);
    vec![
        ("libtorch", cuda::libtorch_folder().map(|folder| format!("{}, in {}", libtorch_version(), folder.display()))),
        ("CPU", cpu()),
        ("driver", Ok(driver)),
        ("GPUs", found),
        ("CUDA", excused(cuda::versions().map(|[version, _]| dotted(version)))),
        ("NVRTC", excused(nvrtc())),
        ("NCCL", excused(cuda::versions().map(nccl))),
    ]
}

fn cpu() -> Result<String> {
    let bf16 = if device::cpu_has_bf16() { "with" } else { "without" };
    let (cores, free) = (thread::available_parallelism()?, device::free_memory(tch::Device::Cpu, 1)? as f64 / 1e9);
    Ok(format!("{}, {cores} cores, {bf16} bf16, {free:.0} GB free", std::env::consts::ARCH))
}

/// libtorch compiles some operators at run time.
fn nvrtc() -> Result<String> {
    cuda::binding()?;
    let [major, minor] = gpus::get(0).map_or([9, 0], |gpu| gpu.capability);
    let options =
        CompileOptions { options: vec![format!("--gpu-architecture=sm_{major}{minor}")], ..Default::default() };
    compile_ptx_with_opts("__global__ void empty() {}", options)?;
    let mut version = [0, 0];
    // SAFETY: the library is loaded, since it has compiled, and the call only writes two numbers.
    unsafe { nvrtcVersion(&mut version[0], &mut version[1]) }.result()?;
    Ok(format!("{}.{}, and it compiles for sm_{major}{minor}", version[0], version[1]))
}
