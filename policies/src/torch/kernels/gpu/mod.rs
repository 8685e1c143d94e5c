//! The kernels of a GPU: libtorch's own operators. None of them waits for the device, or is compiled at run time.

mod emulated;
mod flash;
mod paged;
mod varlen;

use tch::{Device, Kind, Tensor};

use self::flash::FlashAttention;
pub use self::paged::{PagedAttention, PagedShape};
use super::{Attention, Kernels, Segment, Softmax};
use crate::torch::binding::operators::rms_norm_backward;

struct Gpu;

pub fn on(device: Device) -> &'static dyn Kernels {
    if device == Device::Cpu {
        emulated::install();
    }
    &Gpu
}

impl Kernels for Gpu {
    fn linear(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        x.mm(&weight.tr())
    }

    fn linear_with_bias(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
        bias.addmm(x, &weight.tr())
    }

    fn addmm_bf16(&self, sum: &Tensor, [left, right]: [&Tensor; 2]) {
        _ = sum.addmm_dtype_out(sum, &left.tr(), right, Kind::Float);
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor {
        x.rms_norm(weight.size(), Some(weight), epsilon)
    }

    fn rms_norm_backward(
        &self,
        [x, weight]: [&Tensor; 2],
        epsilon: f64,
        grad_output: &Tensor,
        with_weight: bool,
    ) -> (Tensor, Option<Tensor>) {
        let [x, grad_output] = [x, grad_output].map(Tensor::contiguous);
        let (_, inverse_rms) = x.internal_fused_rms_norm(weight.size(), Some(weight), epsilon);
        let [grad_x, grad_weight] = rms_norm_backward([&grad_output, &x, &inverse_rms, weight], with_weight);
        (grad_x, with_weight.then_some(grad_weight))
    }

    fn rope(&self, heads: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
        let halves_swapped = heads.unflatten(-1, [2, -1]).flip([-2]).flatten(-2, -1);
        (heads * cos).addcmul_(&halves_swapped, signed_sin)
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu().g_mul_(&halves[1])
    }

    fn swiglu_backward(&self, gate_up: &Tensor, grad_output: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        Tensor::cat(&[halves[0].silu_backward(&(grad_output * &halves[1])), halves[0].silu() * grad_output], 1)
    }

    fn softmax(&self, logits: &Tensor, temperature: f64, kind: Kind, with_entropy: bool) -> Softmax {
        let scaled =
            if temperature == 1.0 { logits.shallow_clone() } else { logits.to_kind(Kind::Float) / temperature };
        let probabilities = scaled.softmax(1, Kind::Float);
        let (largest, place) = scaled.max_dim(1, true);
        Softmax {
            lse: largest - probabilities.gather(1, &place, false).log(),
            entropies: with_entropy.then(|| -probabilities.xlogy(&probabilities).sum_dim_intlist(1, true, None)),
            probabilities: probabilities.to_kind(kind),
        }
    }

    fn attention(&self, segments: Vec<Segment>, rows: usize, device: Device) -> Box<dyn Attention> {
        Box::new(FlashAttention::new(&segments, rows, device))
    }

    fn supports_cuda_graphs(&self) -> bool {
        true
    }
}
