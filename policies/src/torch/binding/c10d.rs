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

use super::{Handle, Text, check};

unsafe extern "C" {
    fn rubrium_store(host: Text, port: u16, listener: c_int, timeout: i64, made: &mut Handle) -> Text;
    fn rubrium_store_add(store: Handle, key: Text, amount: i64, sum: &mut i64) -> Text;
    fn rubrium_gloo(
        store: Handle,
        prefix: Text,
        rank: c_int,
        size: c_int,
        address: Text,
        timeout: i64,
        made: &mut Handle,
    ) -> Text;
    fn rubrium_nccl(store: Handle, prefix: Text, rank: c_int, size: c_int, timeout: i64, made: &mut Handle) -> Text;
    fn rubrium_all_to_all(
        backend: Handle,
        output: *const C_tensor,
        output_counts: *const i64,
        input: *const C_tensor,
        input_counts: *const i64,
    ) -> Text;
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

// SAFETY: neither is ever freed, and c10d's stores and backends may be called from any thread.
unsafe impl Send for Store {}
unsafe impl Sync for Store {}
unsafe impl Send for Backend {}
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
        // SAFETY: the strings outlive the call.
        Backend::new(prefix, size, |prefix, made| unsafe {
            rubrium_gloo(self.handle, prefix, rank.into(), size.into(), address, self.milliseconds, made)
        })
    }

    /// libtorch's CUDA library must be loaded.
    pub fn nccl(&self, prefix: &str, rank: u16, size: u16) -> Result<Backend> {
        // SAFETY: the string outlives the call.
        Backend::new(prefix, size, |prefix, made| unsafe {
            rubrium_nccl(self.handle, prefix, rank.into(), size.into(), self.milliseconds, made)
        })
    }
}

impl Backend {
    fn new(prefix: &str, size: u16, make: impl FnOnce(Text, &mut Handle) -> Text) -> Result<Self> {
        let (prefix, mut handle) = (CString::new(prefix)?, ptr::null_mut());
        // SAFETY: `make` is a call into the binding.
        unsafe { check(make(prefix.as_ptr(), &mut handle)) }?;
        Ok(Self { handle, size: size.into() })
    }

    /// Cuts `input` into a piece for each rank, and fills `output` with a piece from each. The counts are lengths.
    pub fn all_to_all(&self, output: &Tensor, received: &[i64], input: &Tensor, sent: &[i64]) -> Result<()> {
        assert!(received.len() == self.size && sent.len() == self.size);
        let (output, input) = (output.as_ptr(), input.as_ptr());
        // SAFETY: there is a count for each rank, and c10d checks them against the tensors.
        unsafe { check(rubrium_all_to_all(self.handle, output, received.as_ptr(), input, sent.as_ptr())) }
    }
}
