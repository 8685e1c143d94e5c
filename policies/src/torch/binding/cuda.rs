//! A GPU's memory, streams and graphs.

use std::ptr;

use anyhow::Result;

use super::{Handle, Text, check};

unsafe extern "C" {
    safe fn rubrium_free_memory(gpu: i8, bytes: &mut usize) -> Text;
    safe fn rubrium_empty_cache() -> Text;
    safe fn rubrium_own_stream(gpu: i8) -> Text;
    safe fn rubrium_graph_new(made: &mut Handle) -> Text;
    fn rubrium_graph_begin(graph: Handle) -> Text;
    fn rubrium_graph_end(graph: Handle) -> Text;
    fn rubrium_graph_replay(graph: Handle) -> Text;
    fn rubrium_graph_drop(graph: Handle) -> Text;
}

pub fn free_memory(gpu: usize) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: it is the binding's result.
    unsafe { check(rubrium_free_memory(gpu.try_into()?, &mut bytes)) }?;
    Ok(bytes)
}

/// Gives back the memory that libtorch holds for later tensors. A tensor must have been made on a GPU before.
pub fn empty_cache() -> Result<()> {
    // SAFETY: it is the binding's result.
    unsafe { check(rubrium_empty_cache()) }
}

/// Moves this thread's work to a stream other than the default one, which can't be captured.
pub fn use_own_stream(gpu: usize) -> Result<()> {
    // SAFETY: it is the binding's result.
    unsafe { check(rubrium_own_stream(gpu.try_into()?)) }
}

/// Kernels that are launched again, on the same addresses, by one call.
pub struct Graph(Handle);

impl Graph {
    /// Records what `work` launches, without running it. `work` must neither copy from the host nor wait for the GPU.
    pub fn capture<T>(work: impl FnOnce() -> T) -> Result<(Self, T)> {
        let mut handle = ptr::null_mut();
        // SAFETY: the graph is live from the first call until it is dropped.
        unsafe {
            check(rubrium_graph_new(&mut handle))?;
            let graph = Self(handle);
            check(rubrium_graph_begin(handle))?;
            let output = work();
            check(rubrium_graph_end(handle))?;
            Ok((graph, output))
        }
    }

    /// # Safety
    /// Every tensor from outside that the captured work used must still be alive.
    pub unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the graph is live, and the caller vouches for its addresses.
        unsafe { check(rubrium_graph_replay(self.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is live, and is not used again.
        unsafe { rubrium_graph_drop(self.0) };
    }
}

#[test]
fn every_function_that_is_found_by_name_is_in_libtorchs_cuda_library() {
    let source = include_str!("aten.cpp").split('"').filter(|text| text.starts_with("_ZN"));
    let names: Vec<String> = source.map(|name| format!("{name}\0")).collect();
    let library = std::fs::File::open(concat!(env!("RUBRIUM_LIBTORCH_LIB"), "/libtorch_cuda.so"));
    let Ok(library) = library else { return println!("skipped: this libtorch was built without CUDA") };
    // SAFETY: it is only read.
    let library = unsafe { memmap2::Mmap::map(&library) }.unwrap();
    let search = aho_corasick::AhoCorasick::new(&names).unwrap();
    let found: std::collections::HashSet<_> = search.find_iter(&library[..]).map(|found| found.pattern()).collect();
    assert!(!names.is_empty() && found.len() == names.len(), "{found:?} of {names:?}");
}
