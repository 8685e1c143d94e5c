//! The torch policy: a Hugging Face model, sampled and trained through libtorch.
//!
//! Each module imports only from those before it: `binding`, `device`, `kernels`, `model`, `grammar`, `distributed`, `train`,
//! `infer`, `engine`, `doctor`, `worker`, `policy`, `spec`.
//!
//! To follow a request, read from the end: `policy` tokenizes it, `worker` takes it to the device's thread, and there
//! `engine` gives it to `infer` or `train`.

#![warn(clippy::undocumented_unsafe_blocks)]

mod binding;
mod device;
mod distributed;
pub mod doctor;
mod engine;
mod grammar;
mod infer;
mod kernels;
mod model;
mod policy;
mod spec;
#[cfg(test)]
mod tests;
mod train;
mod worker;

use std::env;

pub use self::{distributed::join_peers, model::merge as merge_adapters, spec::TorchSpec};

/// Tunes libtorch for the whole process: its CPU allocator, and what only the environment can set.
///
/// Without it the results are the same, but a CPU is slower and takes more memory, and a failure of NCCL aborts the
/// process instead of returning an error.
///
/// # Safety
/// The process must have no other thread: this writes the environment, and replaces libtorch's allocator.
pub unsafe fn set_up_process() {
    // libtorch compiles a bf16 matmul for each shape, and keeps 1,024 in each of two caches. Most steps have new
    // shapes, so those would grow by a gigabyte. 128 still hold all of one pass's.
    let caches = ["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"];
    let caches = caches.into_iter().filter(|name| env::var_os(name).is_none()).map(|name| (name, "128"));
    // Only this makes NCCL report a failure to its caller, instead of aborting the process from another thread.
    let is_distributed = matches!(distributed::LaunchEnv::of_process(), Ok(Some(_)));
    let nccl = is_distributed.then_some(("TORCH_NCCL_BLOCKING_WAIT", "1"));
    // SAFETY: the caller vouches that there is no other thread to read the environment or to use libtorch.
    unsafe {
        device::install_allocator();
        caches.chain(nccl).for_each(|(name, value)| env::set_var(name, value));
    }
}
