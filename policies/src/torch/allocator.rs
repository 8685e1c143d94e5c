//! Gives tensors on the CPU a heap of their own. In glibc's, they are either faulted in anew each time or, if freed
//! memory is kept, leave holes that small objects split, so that the next tensor of the same size no longer fits.

use std::ffi::{c_long, c_void};

use libmimalloc_sys::{
    mi_collect, mi_free, mi_malloc_aligned, mi_option_arena_purge_immediate_size, mi_option_purge_delay,
    mi_option_set_default,
};

use super::binding;

/// From now on, freed tensors' memory is reused, in huge pages. It must be called before any thread starts.
pub fn keep_freed_memory() {
    const DAY_IN_MILLISECONDS: c_long = 86_400_000;
    const ANY_KIBIBYTES: c_long = 1 << 30;
    extern "C" fn take(bytes: usize) -> *mut c_void {
        // SAFETY: the alignment, which is libtorch's own, is a power of two.
        unsafe { mi_malloc_aligned(bytes, 64) }
    }
    // SAFETY: the options take plain integers, and `mi_free` frees what `take` gives, from any thread.
    unsafe {
        // A delay that never ended would keep `return_freed_memory` from returning any.
        mi_option_set_default(mi_option_purge_delay, DAY_IN_MILLISECONDS);
        mi_option_set_default(mi_option_arena_purge_immediate_size, ANY_KIBIBYTES);
        binding::allocate_with(take, mi_free);
    }
}

pub fn return_freed_memory() {
    // SAFETY: it has no preconditions.
    unsafe { mi_collect(true) }
}
