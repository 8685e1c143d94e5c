//! What the torch policy finds on this machine.

use std::{ffi::c_int, thread};

use anyhow::Result;
use cudarc::nvrtc::sys::nvrtcVersion;

use crate::torch::{
    binding::{cuda, libtorch_version},
    hardware::{
        self,
        gpus::{self, Gpus, dotted},
    },
    kernels::{Variant, compile},
};

/// Each has a name. An error is something that would stop a run on this machine.
pub fn facts() -> Vec<(&'static str, Result<String>)> {
    let survey = gpus::survey();
    let needs_cuda = !matches!(survey, Ok(Gpus::Absent(_)));
    let excused = |fact: Result<String>| {
        fact.or_else(|error| if needs_cuda { Err(error) } else { Ok(format!("none: {error:#}")) })
    };
    let driver = gpus::driver_version().map_or("none".into(), |version| format!("runs CUDA up to {}", dotted(version)));
    let found = survey.map(|found| match found {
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
    let bf16 = if hardware::cpu_has_bf16() { "with" } else { "without" };
    let (cores, free) = (thread::available_parallelism()?, hardware::free_memory(tch::Device::Cpu, 1)? as f64 / 1e9);
    Ok(format!("{}, {cores} cores, {bf16} bf16, {free:.0} GB free", std::env::consts::ARCH))
}

fn nvrtc() -> Result<String> {
    let capability = gpus::get(0).map_or([9, 0], |gpu| gpu.capability);
    compile(capability, Variant { is_bf16: true, is_wide: true })?;
    let [mut major, mut minor]: [c_int; 2] = [0, 0];
    // SAFETY: the library is loaded, since it has compiled, and the call only writes two numbers.
    unsafe { nvrtcVersion(&mut major, &mut minor) }.result()?;
    Ok(format!("{major}.{minor}, and it compiles Rubrium's kernels for sm_{}{}", capability[0], capability[1]))
}
