//! Safe calls into `dispatcher.cpp`.

use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
};

use anyhow::{Context, Result};
use rubrium_actors::Failure;
use tch::Tensor;
use torch_sys::C_tensor;

use super::{Text, check};

/// It returns the operator's first results, and no more than the operator has.
pub type Kernel = fn(&Arguments) -> Result<Vec<Tensor>>;

#[repr(C)]
struct Argument {
    name: Text,
    tensor: *mut C_tensor,
    number: f64,
}

type Call = unsafe extern "C" fn(*const c_void, *const Argument, usize, *mut *const C_tensor) -> Text;

unsafe extern "C" {
    fn rubrium_implement(name: Text, call: Call, kernel: *const c_void) -> Text;
}

/// By the names in the operator's schema.
pub struct Arguments<'a>(&'a [Argument]);

impl Arguments<'_> {
    fn get(&self, name: &str) -> &Argument {
        // SAFETY: the names are the schema's C strings.
        let found = self.0.iter().find(|given| unsafe { CStr::from_ptr(given.name) }.to_bytes() == name.as_bytes());
        found.unwrap_or_else(|| panic!("the operator has no `{name}`"))
    }

    pub fn optional(&self, name: &str) -> Option<Tensor> {
        let tensor = self.get(name).tensor;
        // SAFETY: the tensor lasts for the call.
        (!tensor.is_null()).then(|| unsafe { Tensor::clone_from_ptr(tensor) })
    }

    pub fn tensors<const N: usize>(&self, names: [&str; N]) -> Result<[Tensor; N]> {
        let found = names.iter().map(|name| self.optional(name).with_context(|| format!("`{name}` is missing")));
        Ok(found.collect::<Result<Vec<_>>>()?.try_into().expect("one for each name"))
    }

    /// Absent where the argument is `None`. A flag is 0 or 1.
    pub fn number(&self, name: &str) -> Option<f64> {
        Some(self.get(name).number).filter(|number| !number.is_nan())
    }
}

/// From now on, `kernel` computes an operator of ATen's on the CPU.
///
/// # Safety
/// `kernel` must return no more tensors than the operator does.
pub unsafe fn implement(operator: &CStr, kernel: Kernel) {
    // SAFETY: the name is a C string, and `call` takes the pointer for what it is.
    unsafe { check(rubrium_implement(operator.as_ptr(), call, kernel as *const c_void)) }.expect("ATen has it");
}

/// # Safety
/// As `dispatcher.cpp` calls it, with a [`Kernel`], `count` arguments, and room for the operator's results.
unsafe extern "C" fn call(
    kernel: *const c_void,
    given: *const Argument,
    count: usize,
    results: *mut *const C_tensor,
) -> Text {
    thread_local! {
        /// It must outlive this call, until C++ has copied it, and C++ has nowhere to hold a Rust value.
        static OUTCOME: RefCell<Result<Vec<Tensor>, CString>> = const { RefCell::new(Ok(Vec::new())) };
    }
    // SAFETY: the caller vouches for both.
    let (kernel, given) =
        unsafe { (std::mem::transmute::<*const c_void, Kernel>(kernel), slice::from_raw_parts(given, count)) };
    let outcome = catch_unwind(AssertUnwindSafe(|| kernel(&Arguments(given))));
    let outcome = outcome.unwrap_or_else(|panic| Err(Failure::from_panic(panic).into_error()));
    OUTCOME.set(outcome.map_err(|error| CString::new(format!("{error:#}")).unwrap_or_default()));
    OUTCOME.with_borrow(|outcome| match outcome {
        Ok(tensors) => {
            // SAFETY: the caller vouches for a slot for each result, and `implement`'s that there are no more.
            tensors.iter().enumerate().for_each(|(n, tensor)| unsafe { results.add(n).write(tensor.as_ptr()) });
            ptr::null()
        }
        Err(message) => message.as_ptr(),
    })
}
