//! Operators on tensors. Like tch's own, they panic if libtorch throws.

use std::ptr;

use rubrium_actors::Optimiser;
use tch::Tensor;
use torch_sys::C_tensor;

use super::{Text, check};

type Given = *const C_tensor;
type Made = *mut C_tensor;

unsafe extern "C" {
    fn rubrium_adamw(tensors: &[Given; 6], rate: f64, beta1: f64, beta2: f64, decay: f64, epsilon: f64) -> Text;
    fn rubrium_flash(
        tensors: &[Given; 6],
        max_seqlen_q: i64,
        max_seqlen_k: i64,
        is_causal: bool,
        made: *mut Made,
    ) -> Text;
    fn rubrium_efficient(
        tensors: &[Given; 6],
        max_seqlen_q: i64,
        max_seqlen_k: i64,
        is_causal: bool,
        made: *mut Made,
    ) -> Text;
    fn rubrium_qlinear_prepack(weight: Given, made: *mut Made) -> Text;
    fn rubrium_qlinear(tensors: &[Given; 4], zero_point: i64, made: *mut Made) -> Text;
    fn rubrium_rms_norm_backward(tensors: &[Given; 4], with_weight: bool, made: *mut Made) -> Text;
}

/// # Safety
/// `call` must be a call into the binding that makes `N` tensors.
unsafe fn make<const N: usize>(call: impl FnOnce(*mut Made) -> Text) -> [Tensor; N] {
    let mut made = [ptr::null_mut(); N];
    // SAFETY: if nothing was thrown, each is a new tensor that nobody else owns.
    unsafe {
        check(call(made.as_mut_ptr())).unwrap_or_else(|error| panic!("{error}"));
        made.map(|tensor| Tensor::from_ptr(tensor))
    }
}

/// One step of PyTorch's fused AdamW, in place. `steps` counts this one, and the gradient is divided by `divisor`.
pub fn adamw([weights, gradient, first, second]: [&Tensor; 4], steps: &Tensor, divisor: &Tensor, settings: Optimiser) {
    let Optimiser { learning_rate, betas, epsilon, weight_decay, .. } = settings;
    let tensors = [weights, gradient, first, second, steps, divisor].map(Tensor::as_ptr);
    // SAFETY: the tensors are borrowed for the call, which makes none.
    let [] = unsafe { make(|_| rubrium_adamw(&tensors, learning_rate, betas[0], betas[1], weight_decay, epsilon)) };
}

/// PyTorch's two fused kernels for attention.
#[derive(Clone, Copy, PartialEq)]
pub enum AttentionKernel {
    Flash,
    MemoryEfficient,
}

/// The output and the LSE. With `seqused_k`, each sequence's keys may start anywhere.
pub fn attention(
    kernel: AttentionKernel,
    [queries, keys, values]: [&Tensor; 3],
    cu_seqlens: &[Tensor; 2],
    seqused_k: Option<&Tensor>,
    [max_seqlen_q, max_seqlen_k]: [i64; 2],
    is_causal: bool,
) -> [Tensor; 2] {
    let tensors = [Some(queries), Some(keys), Some(values), Some(&cu_seqlens[0]), Some(&cu_seqlens[1]), seqused_k];
    let tensors = tensors.map(|tensor| tensor.map_or(ptr::null(), Tensor::as_ptr));
    let call = if kernel == AttentionKernel::Flash { rubrium_flash } else { rubrium_efficient };
    // SAFETY: the tensors are borrowed for the call, only the last may be null, and either call makes two.
    unsafe { make(|made| call(&tensors, max_seqlen_q, max_seqlen_k, is_causal, made)) }
}

/// The gradients w.r.t. `x` and, if asked for, by the weight, which is otherwise an undefined tensor.
pub fn rms_norm_backward([grad_output, x, inverse_rms, weight]: [&Tensor; 4], with_weight: bool) -> [Tensor; 2] {
    let tensors = [grad_output, x, inverse_rms, weight].map(Tensor::as_ptr);
    // SAFETY: the tensors are borrowed for the call, which makes two.
    unsafe { make(|made| rubrium_rms_norm_backward(&tensors, with_weight, made)) }
}

/// Lays out a weight in int8 for [`qlinear`].
pub fn qlinear_prepack(weight: &Tensor) -> Tensor {
    // SAFETY: the tensor is borrowed for the call, which makes one.
    let [packed] = unsafe { make(|made| rubrium_qlinear_prepack(weight.as_ptr(), made)) };
    packed
}

/// oneDNN's `(x − zero_point) · weightᵀ · scales`, in single precision, where `x` is in uint8.
pub fn qlinear([x, packed, scales, weight_zero_points]: [&Tensor; 4], zero_point: u8) -> Tensor {
    let tensors = [x, packed, scales, weight_zero_points].map(Tensor::as_ptr);
    // SAFETY: the tensors are borrowed for the call, which makes one.
    let [product] = unsafe { make(|made| rubrium_qlinear(&tensors, zero_point.into(), made)) };
    product
}
