//! The calls into libtorch that tch lacks. The C++ beside this only passes them on.

pub mod c10d;
pub mod cuda;
pub mod dispatcher;
pub mod operators;
#[cfg(test)]
pub mod recorder;

use std::ffi::{CStr, c_char, c_void};

use anyhow::{Result, bail};

type Handle = *mut c_void;
type Text = *const c_char;

/// # Safety
/// `thrown` must be what this thread's latest call into the binding returned.
unsafe fn check(thrown: Text) -> Result<()> {
    if thrown.is_null() {
        return Ok(());
    }
    // SAFETY: it is a C string until the next call.
    bail!("{}", unsafe { CStr::from_ptr(thrown) }.to_string_lossy().trim())
}

type Take = extern "C" fn(bytes: usize) -> Handle;
type GiveBack = unsafe extern "C" fn(Handle);

unsafe extern "C" {
    safe fn rubrium_libtorch_version() -> Text;
    fn rubrium_allocate_with(take: Take, give_back: GiveBack) -> Text;
}

/// The one that this was compiled against.
pub fn libtorch_version() -> String {
    // SAFETY: it is a constant C string.
    unsafe { CStr::from_ptr(rubrium_libtorch_version()) }.to_string_lossy().into()
}

/// Sets where tensors on the CPU get their memory.
///
/// # Safety
/// The two must be an allocator's, for any thread, and no other thread may be using libtorch.
pub unsafe fn allocate_with(take: Take, give_back: GiveBack) {
    // SAFETY: the caller vouches for it.
    unsafe { check(rubrium_allocate_with(take, give_back)) }.expect("it only stores them");
}
