//! Safe calls into `c10d.cpp`.

use std::{
    ffi::{CStr, CString, c_int},
    net::{IpAddr, TcpListener},
    os::fd::IntoRawFd,
    ptr,
    time::Duration,
};

use anyhow::Result;
use tch::Tensor;
use torch_sys::C_tensor;

use super::{Handle, Text, check, cuda};

unsafe extern "C" {
    fn rubrium_store(host: Text, port: u16, listener: c_int, timeout: i64, made: &mut Handle) -> Text;
    fn rubrium_store_add(store: Handle, key: Text, amount: i64, sum: &mut i64) -> Text;
    fn rubrium_store_within(store: Handle, prefix: Text, made: &mut Handle) -> Text;
    fn rubrium_gloo(store: Handle, rank: c_int, size: c_int, address: Text, timeout: i64, made: &mut Handle) -> Text;
    fn rubrium_all_to_all(
        backend: Handle,
        output: *const C_tensor,
        output_counts: *const i64,
        input: *const C_tensor,
        input_counts: *const i64,
        made: &mut Handle,
    ) -> Text;
    fn rubrium_wait(work: Handle) -> Text;
}

/// The counters and addresses through which ranks find each other. What is made from it has its deadline.
pub struct Store {
    handle: Handle,
    milliseconds: i64,
}

/// Gloo or NCCL, connected to every rank.
#[derive(Clone, Copy)]
pub struct Backend {
    handle: Handle,
    size: usize,
}

// SAFETY: the store is never freed, and belongs to no thread.
unsafe impl Send for Store {}
// SAFETY: c10d's TCP store takes a lock for each operation.
unsafe impl Sync for Store {}
// SAFETY: the backend is never freed, and belongs to no thread.
unsafe impl Send for Backend {}
// SAFETY: c10d's backends may be called from any thread.
unsafe impl Sync for Backend {}

impl Store {
    /// With a `listener`, this process also serves it.
    pub fn connect(host: &str, port: u16, listener: Option<TcpListener>, deadline: Duration) -> Result<Self> {
        let (host, listener) = (CString::new(host)?, listener.map_or(-1, IntoRawFd::into_raw_fd));
        // c10d passes it to `poll` as an int.
        let milliseconds = deadline.as_millis().clamp(1, i32::MAX as u128) as i64;
        let mut handle = ptr::null_mut();
        // SAFETY: the string outlives the call, and the socket is given away.
        unsafe { check(rubrium_store(host.as_ptr(), port, listener, milliseconds, &mut handle)) }?;
        Ok(Self { handle, milliseconds })
    }

    /// Adds to a counter, which starts at 0, and returns its value.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let (key, mut sum) = (CString::new(key)?, 0);
        // SAFETY: the string outlives the call.
        unsafe { check(rubrium_store_add(self.handle, key.as_ptr(), amount, &mut sum)) }?;
        Ok(sum)
    }

    /// With no `address`, c10d chooses where to listen.
    pub fn gloo(&self, prefix: &str, rank: u16, size: u16, address: Option<IpAddr>) -> Result<Backend> {
        let address = address.map(|address| CString::new(address.to_string())).transpose()?;
        let address = address.as_deref().map_or(ptr::null(), CStr::as_ptr);
        // SAFETY: the store is live, and the string outlives the call.
        self.backend(prefix, size, |store, made| unsafe {
            rubrium_gloo(store, rank.into(), size.into(), address, self.milliseconds, made)
        })
    }

    pub fn nccl(&self, prefix: &str, rank: u16, size: u16) -> Result<Backend> {
        let nccl = cuda::binding()?.nccl;
        // SAFETY: the store is live.
        self.backend(prefix, size, |store, made| unsafe {
            nccl(store, rank.into(), size.into(), self.milliseconds, made)
        })
    }

    /// `make` is a call into the binding, which is given a store of the keys under `prefix`.
    fn backend(&self, prefix: &str, size: u16, make: impl FnOnce(Handle, &mut Handle) -> Text) -> Result<Backend> {
        let (prefix, mut store, mut handle) = (CString::new(prefix)?, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the string outlives the call, and both results are the binding's.
        unsafe {
            check(rubrium_store_within(self.handle, prefix.as_ptr(), &mut store))?;
            check(make(store, &mut handle))?;
        }
        Ok(Backend { handle, size: size.into() })
    }
}

impl Backend {
    /// Begins to cut `input` into a piece for each rank, and to fill `output` with a piece from each. The counts are
    /// lengths.
    pub fn all_to_all(&self, output: &Tensor, received: &[i64], input: &Tensor, sent: &[i64]) -> Result<Pending> {
        assert!(received.len() == self.size && sent.len() == self.size);
        let (to, from, mut work) = (output.as_ptr(), input.as_ptr(), ptr::null_mut());
        // SAFETY: there is a count for each rank, and c10d checks them against the tensors.
        unsafe { check(rubrium_all_to_all(self.handle, to, received.as_ptr(), from, sent.as_ptr(), &mut work)) }?;
        Ok(Pending(work))
    }
}

/// A collective that has begun. c10d keeps its tensors alive. One that is dropped, as after an error, is never freed.
#[must_use]
pub struct Pending(Handle);

impl Pending {
    pub fn wait(self) -> Result<()> {
        // SAFETY: the work is live, and is given away.
        unsafe { check(rubrium_wait(self.0)) }
    }
}
