//! The kernels of a GPU: libtorch's own operators. None of them waits for the device, or is compiled at run time.

mod flash;
mod paged;
mod stand_ins;
mod varlen;

use tch::{Device, Kind, Tensor};

use self::flash::Flash;
pub use self::paged::{Paged, PagedShape};
use super::{Attention, Kernels, Part, Softmax};
use crate::torch::binding::operators::rms_norm_backward;

struct Gpu;

pub fn on(device: Device) -> &'static dyn Kernels {
    if device == Device::Cpu {
        stand_ins::install();
    }
    &Gpu
}

impl Kernels for Gpu {
    fn linear(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        x.mm(&weight.tr())
    }

    fn affine(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
        bias.addmm(x, &weight.tr())
    }

    fn add_bf16_product(&self, sum: &Tensor, [left, right]: [&Tensor; 2]) {
        _ = sum.addmm_dtype_out(sum, &left.tr(), right, Kind::Float);
    }

    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor {
        x.rms_norm(weight.size(), Some(weight), epsilon)
    }

    fn norm_back(
        &self,
        [x, weight]: [&Tensor; 2],
        epsilon: f64,
        upstream: &Tensor,
        with_weight: bool,
    ) -> (Tensor, Option<Tensor>) {
        let [x, upstream] = [x, upstream].map(Tensor::contiguous);
        let (_, inverse_rms) = x.internal_fused_rms_norm(weight.size(), Some(weight), epsilon);
        let [by_x, by_weight] = rms_norm_backward([&upstream, &x, &inverse_rms, weight], with_weight);
        (by_x, with_weight.then_some(by_weight))
    }

    fn rotate(&self, heads: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
        let halves_swapped = heads.unflatten(-1, [2, -1]).flip([-2]).flatten(-2, -1);
        (heads * cos).addcmul_(&halves_swapped, signed_sin)
    }

    fn gate(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu().g_mul_(&halves[1])
    }

    fn gate_back(&self, gate_up: &Tensor, upstream: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        Tensor::cat(&[halves[0].silu_backward(&(upstream * &halves[1])), halves[0].silu() * upstream], 1)
    }

    fn softmax(&self, logits: &Tensor, temperature: f64, kind: Kind, with_entropy: bool) -> Softmax {
        let scaled =
            if temperature == 1.0 { logits.shallow_clone() } else { logits.to_kind(Kind::Float) / temperature };
        let probabilities = scaled.softmax(1, Kind::Float);
        let (largest, place) = scaled.max_dim(1, true);
        Softmax {
            log_sums: largest - probabilities.gather(1, &place, false).log(),
            entropies: with_entropy.then(|| -probabilities.xlogy(&probabilities).sum_dim_intlist(1, true, None)),
            probabilities: probabilities.to_kind(kind),
        }
    }

    fn attention(&self, parts: Vec<Part>, rows: usize, device: Device) -> Box<dyn Attention> {
        Box::new(Flash::new(&parts, rows, device))
    }

    fn replays(&self) -> bool {
        true
    }
}
