//! Where tensors on the CPU get their memory: mimalloc. With glibc's allocator they are either faulted in anew each
//! time or, if freed memory is kept, leave holes that small objects split, so that the next of that size doesn't fit.

use std::ffi::{c_long, c_void};

use libmimalloc_sys::{
    mi_collect, mi_free, mi_malloc_aligned, mi_option_arena_purge_immediate_size, mi_option_purge_delay, mi_option_set,
};

use crate::torch::binding;

/// Puts tensors in huge pages, without which a CPU that streams weights spends much of its time finding them.
///
/// # Safety
/// No other thread may be using libtorch.
pub unsafe fn install_allocator() {
    extern "C" fn take(bytes: usize) -> *mut c_void {
        // SAFETY: the alignment, which is libtorch's own, is a power of two.
        unsafe { mi_malloc_aligned(bytes, 64) }
    }
    // SAFETY: `mi_free` frees what `take` gives, from any thread, and the caller vouches for the rest.
    unsafe { binding::allocate_with(take, mi_free) }
}

/// From now on freed memory is reused, and not given back to be faulted in again.
pub fn keep_freed_memory() {
    // With no end to the delay, `return_freed_memory` would return nothing.
    const DAY_IN_MILLISECONDS: c_long = 86_400_000;
    const TEBIBYTE_IN_KIBIBYTES: c_long = 1 << 30;
    // SAFETY: each stores one word, and a thread that allocates meanwhile may act on the old value or the new.
    unsafe {
        mi_option_set(mi_option_purge_delay, DAY_IN_MILLISECONDS);
        mi_option_set(mi_option_arena_purge_immediate_size, TEBIBYTE_IN_KIBIBYTES);
    }
}

pub fn return_freed_memory() {
    // SAFETY: it has no preconditions.
    unsafe { mi_collect(true) }
}
