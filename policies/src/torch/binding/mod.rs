//! The calls into libtorch that tch lacks. The C++ beside this only passes them on.

pub mod c10d;
pub mod cuda;
pub mod operators;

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
