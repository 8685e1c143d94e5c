//! Finds the machine's NVIDIA GPUs, and tells having none from having some that can't be used.

use std::{env, fmt, path::Path, sync::LazyLock};

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::{
    result::{self as driver, DriverError},
    sys::{self, CUdevice_attribute as Attribute, CUresult},
};
use tch::Kind;

use crate::torch::binding::cuda;

/// The oldest compute capability that PyPI's torch has code for: Turing's, as in a T4.
const OLDEST: [i32; 2] = [7, 5];

pub struct Gpu {
    pub name: String,
    pub capability: [i32; 2],
    pub bytes: usize,
    pub uuid: [u8; 16],
}

pub enum Gpus {
    /// In libtorch's order.
    Found(Vec<Gpu>),
    /// With the reason.
    Absent(String),
}

/// An error means that the machine seems to have GPUs, but they are out of reach. It must be called before libtorch
/// first looks for its CUDA library, since it looks only once.
pub fn detect() -> Result<&'static Gpus> {
    /// CUDA starts once in a process, and the GPUs that it sees then never change.
    static DETECTED: LazyLock<Result<Gpus>> = LazyLock::new(|| match start_driver() {
        Ok(()) => list().map(Gpus::Found),
        Err(error) if error.downcast_ref() == Some(&DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            let hidden = env::var("CUDA_VISIBLE_DEVICES").map(|shown| format!(" (CUDA_VISIBLE_DEVICES is `{shown}`)"));
            Ok(Gpus::Absent(format!("the driver shows no GPU{}", hidden.unwrap_or_default())))
        }
        Err(error) if Path::new("/dev/nvidiactl").exists() => Err(error),
        Err(error) => Ok(Gpus::Absent(format!("{error:#}"))),
    });
    DETECTED.as_ref().map_err(|error| anyhow!("{error:#}"))
}

/// Absent unless it can be reached.
pub fn get(index: usize) -> Option<&'static Gpu> {
    if let Ok(Gpus::Found(all)) = detect() { all.get(index) } else { None }
}

/// The newest CUDA that the driver runs, such as 13,000 for 13.0. Absent if there is no driver.
pub fn driver_version() -> Option<i32> {
    let mut version = 0;
    // SAFETY: the library is loaded only if it is there, and the call only writes a number.
    unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut version).result().is_ok() }.then_some(version)
}

/// Such as "13.0".
pub fn dotted(cuda_version: i32) -> String {
    format!("{}.{}", cuda_version / 1000, cuda_version % 1000 / 10)
}

fn start_driver() -> Result<()> {
    driver_version().context("NVIDIA's driver, libcuda.so.1, is not installed")?;
    driver::init().context("NVIDIA's driver doesn't start")
}

fn list() -> Result<Vec<Gpu>> {
    let ([needed, _], offered) = (cuda::versions()?, driver_version().unwrap_or(0));
    ensure!(
        offered / 1000 >= needed / 1000,
        "the driver runs CUDA up to {}, but torch was built for {}; update the driver",
        dotted(offered),
        dotted(needed)
    );
    (0..cuda::count_gpus()?).map(|index| Ok(Gpu::describe(driver::device::get(index as i32)?)?)).collect()
}

impl Gpu {
    fn describe(device: sys::CUdevice) -> Result<Self, DriverError> {
        // SAFETY: the driver gave the device.
        unsafe {
            let major = driver::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = driver::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            Ok(Self {
                name: driver::device::get_name(device)?,
                capability: [major, minor],
                bytes: driver::device::total_mem(device)?,
                uuid: driver::device::get_uuid(device)?.bytes.map(|byte| byte as u8),
            })
        }
    }

    /// Flash attention and fast bf16 both came with Ampere.
    pub fn has_bf16(&self) -> bool {
        self.capability >= [8, 0]
    }

    pub fn check_support(&self, kind: Kind) -> Result<()> {
        let [major, minor] = OLDEST;
        ensure!(self.capability >= OLDEST, "{self} is too old: torch has no code for less than {major}.{minor}");
        ensure!(kind == Kind::Float || self.has_bf16(), "{self} has no bf16; leave out `dtype`, or set it to float32");
        Ok(())
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (Self { name, capability: [major, minor], .. }, gigabytes) = (self, self.bytes as f64 / 1e9);
        write!(formatter, "{name} ({gigabytes:.0} GB, compute capability {major}.{minor})")
    }
}
