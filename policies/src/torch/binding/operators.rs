//! Operators on tensors. Like tch's own, they panic if libtorch throws.

use std::ptr;

use rubrium_actors::Optimiser;
use tch::Tensor;
use torch_sys::C_tensor;

use super::{Text, check};

type Given = *const C_tensor;
type Made = *mut C_tensor;

unsafe extern "C" {
    fn rubrium_pack(weight: Given, rows: i64, made: *mut Made) -> Text;
    fn rubrium_packed_linear(x: Given, weight: Given, made: *mut Made) -> Text;
    fn rubrium_adamw(tensors: &[Given; 6], rate: f64, beta1: f64, beta2: f64, decay: f64, epsilon: f64) -> Text;
    fn rubrium_flash(tensors: &[Given; 6], most_queries: i64, most_keys: i64, is_causal: bool, made: *mut Made)
    -> Text;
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

/// A weight in the layout that oneDNN multiplies fastest. It is a copy.
pub struct Packed(Tensor);

impl Packed {
    pub fn new(weight: &Tensor) -> Self {
        const USUAL_ROWS: i64 = 16;
        // SAFETY: it makes one tensor.
        let [packed] = unsafe { make(|made| rubrium_pack(weight.as_ptr(), USUAL_ROWS, made)) };
        Self(packed)
    }

    /// `x · weightᵀ`
    pub fn linear(&self, x: &Tensor) -> Tensor {
        // SAFETY: it makes one tensor.
        let [product] = unsafe { make(|made| rubrium_packed_linear(x.as_ptr(), self.0.as_ptr(), made)) };
        product
    }
}

/// One step of PyTorch's fused AdamW, in place. `steps` counts this one, and the gradient is divided by `divisor`.
pub fn adamw([weights, gradient, first, second]: [&Tensor; 4], steps: &Tensor, divisor: &Tensor, settings: Optimiser) {
    let Optimiser { learning_rate, betas, epsilon, weight_decay, .. } = settings;
    let tensors = [weights, gradient, first, second, steps, divisor].map(Tensor::as_ptr);
    // SAFETY: it makes no tensor.
    let [] = unsafe { make(|_| rubrium_adamw(&tensors, learning_rate, betas[0], betas[1], weight_decay, epsilon)) };
}

/// Flash attention's output and log-sums. With `key_counts`, each sequence's keys may start anywhere.
pub fn flash(
    [queries, keys, values]: [&Tensor; 3],
    starts: &[Tensor; 2],
    key_counts: Option<&Tensor>,
    [most_queries, most_keys]: [i64; 2],
    is_causal: bool,
) -> [Tensor; 2] {
    let tensors = [Some(queries), Some(keys), Some(values), Some(&starts[0]), Some(&starts[1]), key_counts];
    let tensors = tensors.map(|tensor| tensor.map_or(ptr::null(), Tensor::as_ptr));
    // SAFETY: it makes two tensors.
    unsafe { make(|made| rubrium_flash(&tensors, most_queries, most_keys, is_causal, made)) }
}

#[test]
fn a_packed_weight_gives_the_plain_product_for_any_number_of_rows() {
    let values = |rows: i64| (Tensor::arange(rows * 70, tch::kind::FLOAT_CPU) * 0.37).sin().view([rows, 70]);
    let packed = Packed::new(&values(33));
    for rows in [1, 16, 300] {
        assert!(packed.linear(&values(rows)).allclose(&values(rows).mm(&values(33).tr()), 0.0, 1e-4, false));
    }
}
