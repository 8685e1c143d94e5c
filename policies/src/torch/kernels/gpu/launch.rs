//! Compiles the kernels of `fused.cu` for a GPU, with NVRTC, and launches them on libtorch's stream.

use std::{
    collections::HashMap,
    ffi::{CStr, CString, c_char, c_void},
    sync::{LazyLock, Mutex},
};

use anyhow::{Context, Result, bail};
use cudarc::{
    driver::{
        result as driver,
        sys::{CUcontext, CUmodule},
    },
    nvrtc::{result as nvrtc, sys as nvrtc_sys},
};
use tch::{Device, Kind, Tensor};

use crate::torch::{binding::cuda, hardware::gpus};

const SOURCE: &str = include_str!("fused.cu");
/// How many values a lane takes at a time, where the widths and the addresses allow it.
const WIDE: i64 = 8;
const WARP: u32 = 32;
const MOST_LANES: u32 = 1024;
/// Items that take a warp or less share a block of this many threads.
const SHARED_BLOCK: u32 = 128;

unsafe extern "C" {
    fn rubrium_run_fused(
        name: *const c_char,
        is_bf16: bool,
        is_wide: bool,
        arguments: *const u64,
        bytes: usize,
        items: i64,
    ) -> bool;
}

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// It must be contiguous. One that is absent is a null pointer.
    Tensor(Option<&'a Tensor>),
    Count(i64),
    Real(f64),
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(Some(tensor))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub is_bf16: bool,
    pub is_wide: bool,
}

pub struct Launch<'a> {
    pub kernel: &'static CStr,
    /// The fields of the kernel's struct. The first is a tensor, of the type and on the device that it runs with.
    pub arguments: &'a [Argument<'a>],
    pub items: i64,
    /// How many values an item has.
    pub width: i64,
    /// A number that divides every offset within an item.
    pub step: i64,
}

impl Launch<'_> {
    /// Like an operator of tch's, it panics if it fails.
    ///
    /// # Safety
    /// The arguments must be the kernel's own, and the tensors must have the types and the sizes that it takes.
    pub unsafe fn run(self) {
        let Argument::Tensor(Some(first)) = self.arguments[0] else { panic!("the first argument is a tensor") };
        let (device, mut is_wide) = (first.device(), self.step % WIDE == 0);
        let word = |argument: &Argument| match *argument {
            Argument::Tensor(Some(tensor)) => {
                assert!(tensor.is_contiguous() && tensor.device() == device, "{:?} can't read a tensor", self.kernel);
                let alignment = WIDE as usize * tensor.kind().elt_size_in_bytes();
                // Indices are read one at a time.
                is_wide &= tensor.kind() == Kind::Int64 || tensor.data_ptr().addr().is_multiple_of(alignment);
                tensor.data_ptr().expose_provenance() as u64
            }
            Argument::Tensor(None) => 0,
            Argument::Count(count) => count as u64,
            Argument::Real(real) => real.to_bits(),
        };
        let words: Vec<u64> = self.arguments.iter().map(word).collect();
        assert!([Kind::BFloat16, Kind::Float].contains(&first.kind()));
        let variant = Variant { is_bf16: first.kind() == Kind::BFloat16, is_wide };
        #[cfg(test)]
        self.note();
        if let Device::Cuda(gpu) = device {
            // SAFETY: the caller vouches for the arguments.
            return unsafe { self.run_on(gpu, variant, words) }.unwrap_or_else(|error| panic!("{error:#}"));
        }
        let (name, bytes) = (self.kernel.as_ptr(), size_of_val(&*words));
        // SAFETY: likewise.
        let is_known = unsafe { rubrium_run_fused(name, variant.is_bf16, is_wide, words.as_ptr(), bytes, self.items) };
        assert!(is_known, "no kernel {:?} takes {} arguments", self.kernel, words.len());
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_on(&self, gpu: usize, variant: Variant, mut words: Vec<u64>) -> Result<()> {
        let vectors = self.width / if variant.is_wide { WIDE } else { 1 };
        let lanes = (vectors as u32).next_power_of_two().min(MOST_LANES);
        let together = if lanes <= WARP { SHARED_BLOCK / lanes } else { 1 };
        let (mut items, blocks) = (self.items, (self.items as u64).div_ceil(together.into()).max(1).try_into()?);
        let parameters = &mut [words.as_mut_ptr().cast::<c_void>(), (&raw mut items).cast()];
        let (name, stream) = (CString::new([b"run_", self.kernel.to_bytes()].concat())?, cuda::stream(gpu)?.cast());
        // SAFETY: the module is never unloaded, and every entry takes its kernel's struct and the number of items.
        unsafe {
            let function = driver::module::get_function(module(gpu, variant)?, name)?;
            Ok(driver::launch_kernel(function, (blocks, 1, 1), (lanes, together, 1), 0, stream, parameters)?)
        }
    }

    #[cfg(test)]
    fn note(&self) {
        use crate::torch::binding::recorder::{Call, note};
        let describe = |argument: &Argument| match argument {
            Argument::Tensor(tensor) => format!("{:?} ", tensor.map(|tensor| (tensor.kind(), tensor.size()))),
            Argument::Count(count) => format!("{count} "),
            Argument::Real(real) => format!("{real} "),
        };
        let arguments = self.arguments.iter().chain([&Argument::Count(self.items)]).map(describe).collect();
        note(Call { name: format!("fused::{}", self.kernel.to_string_lossy()), arguments, within: Vec::new() });
    }
}

#[derive(Clone, Copy)]
struct Loaded(CUcontext, CUmodule);

// SAFETY: neither is ever freed, and the driver takes them on any thread.
unsafe impl Send for Loaded {}

/// Also makes the GPU's primary context, which is libtorch's too, this thread's.
fn module(gpu: usize, variant: Variant) -> Result<CUmodule> {
    // Compiling takes a second, so it is done once in a process.
    static LOADED: LazyLock<Mutex<HashMap<(usize, Variant), Loaded>>> = LazyLock::new(Mutex::default);
    let mut loaded = LOADED.lock().expect("nothing here panics");
    if let Some(&Loaded(context, module)) = loaded.get(&(gpu, variant)) {
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(context) }?;
        return Ok(module);
    }
    let code = compile(gpus::get(gpu).context("the GPU is out of reach")?.capability, variant)?;
    // SAFETY: the driver gave the device and the context, and the code is NVRTC's output.
    unsafe {
        let context = driver::primary_ctx::retain(driver::device::get(gpu as i32)?)?;
        driver::ctx::set_current(context)?;
        let module = driver::module::load_data(code.as_ptr().cast()).context("can't load Rubrium's kernels")?;
        loaded.insert((gpu, variant), Loaded(context, module));
        Ok(module)
    }
}

/// To machine code, which unlike PTX any driver of the same major version loads. It needs no GPU.
pub fn compile([major, minor]: [i32; 2], Variant { is_bf16, is_wide }: Variant) -> Result<Vec<u8>> {
    cuda::binding()?;
    let options = [
        format!("--gpu-architecture=sm_{major}{minor}"),
        format!("-DELEMENT={}", if is_bf16 { "bf16" } else { "float" }),
        format!("-DVECTOR={}", if is_wide { WIDE } else { 1 }),
    ];
    let source = CString::new(SOURCE)?;
    let program = nvrtc::create_program(&source, Some(c"fused.cu"))?;
    // SAFETY: the program and its source live until it is destroyed, and `code` has the size that NVRTC gives.
    unsafe {
        if let Err(error) = nvrtc::compile_program(program, &options) {
            let log = nvrtc::get_program_log(program)?;
            bail!(
                "NVRTC can't compile Rubrium's kernels ({error}): {}",
                CStr::from_ptr(log.as_ptr()).to_string_lossy()
            );
        }
        let mut size = 0;
        nvrtc_sys::nvrtcGetCUBINSize(program, &mut size).result()?;
        let mut code = vec![0_u8; size];
        nvrtc_sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result()?;
        nvrtc::destroy_program(program)?;
        Ok(code)
    }
}

#[test]
fn nvrtc_compiles_the_kernels_for_each_generation_of_gpu() {
    let variants = [true, false].map(|is_bf16| [true, false].map(|is_wide| Variant { is_bf16, is_wide }));
    for (capability, variant) in [[9, 0], [12, 0], [7, 5], [8, 6]].into_iter().zip(variants.concat()) {
        let code = compile(capability, variant).unwrap();
        assert!(code.starts_with(b"\x7fELF") && code.windows(11).any(|name| name == b"run_Softmax"));
    }
    assert!(compile([7, 0], variants[0][0]).is_err());
}
