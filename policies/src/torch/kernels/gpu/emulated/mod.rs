//! CPU kernels for the operators that libtorch has only on a GPU, so that a CPU can make a GPU's very calls. Each
//! refuses what the real one refuses or would misread, and fills with NaN what the real one leaves unwritten.

mod attention;
#[cfg(test)]
mod tests;

use std::{ffi::CStr, sync::Once};

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::torch::binding::dispatcher::{Arguments, Kernel, implement};

const ALL: [(&CStr, Kernel); 6] = [
    (c"_flash_attention_forward", attention::flash_forward),
    (c"_flash_attention_backward", attention::flash_backward),
    (c"_efficient_attention_forward", attention::efficient_forward),
    (c"_efficient_attention_backward", attention::efficient_backward),
    (c"_fused_rms_norm_backward", rms_norm_backward),
    (c"addmm.dtype_out", addmm_in_single_precision),
];

pub fn install() {
    /// libtorch has one dispatcher for the process, and a kernel stays registered in it.
    static ONCE: Once = Once::new();
    // SAFETY: none returns more tensors than its operator.
    ONCE.call_once(|| ALL.into_iter().for_each(|(operator, kernel)| unsafe { implement(operator, kernel) }));
}

fn rms_norm_backward(arguments: &Arguments) -> Result<Vec<Tensor>> {
    let [grad_output, x, inverse_rms, weight] = arguments.tensors(["grad_out", "input", "rstd", "weight"])?;
    ensure!(grad_output.kind() == x.kind() && weight.kind() == x.kind(), "the types differ");
    ensure!(grad_output.size() == x.size() && inverse_rms.numel() * weight.numel() == x.numel(), "the shapes differ");
    ensure!(grad_output.is_contiguous() && x.is_contiguous(), "the rows are read as if they were contiguous");
    ensure!(inverse_rms.kind() == Kind::Float && inverse_rms.is_contiguous(), "`rstd` is not the forward pass's");
    let (normed, grad_normed) = (&x * &inverse_rms, grad_output.to_kind(Kind::Float) * &weight);
    let grad_x = (&grad_normed - &normed * (&grad_normed * &normed).mean_dim(-1, true, None)) * inverse_rms;
    let grad_weight = (grad_output * normed).flatten(0, -2).sum_dim_intlist(0, false, None);
    Ok([grad_x, grad_weight].map(|gradient| gradient.to_kind(x.kind())).into())
}

fn addmm_in_single_precision(arguments: &Arguments) -> Result<Vec<Tensor>> {
    let [sum, left, right, out] = arguments.tensors(["self", "mat1", "mat2", "out"])?;
    ensure!([left.kind(), right.kind()] == [Kind::BFloat16; 2], "the factors must be in bf16");
    ensure!(out.kind() == Kind::Float && sum.kind() == Kind::Float, "the sum must be in single precision");
    Ok(vec![sum.addmm_out(&out, &left.to_kind(Kind::Float), &right.to_kind(Kind::Float))])
}
