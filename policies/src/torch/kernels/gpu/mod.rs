//! The kernels of a GPU: libtorch's for matrix products and attention, and fused ones of our own between them. None
//! waits for the device.

mod flash;
mod fused;
mod launch;
mod paged;
mod stand_ins;
mod varlen;

use tch::{Device, Kind, Tensor};

use self::flash::Flash;
pub use self::{
    launch::{Variant, compile},
    paged::{Paged, PagedShape},
};
use super::{Attention, Heads, Kernels, Part, Softmax};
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

    fn add_product(&self, sum: &Tensor, [left, right]: [&Tensor; 2]) {
        _ = sum.addmm_dtype_out(sum, &left.tr(), right, Kind::Float);
    }

    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor {
        fused::norm(x, None, weight, epsilon)
    }

    fn add_and_norm(&self, delta: &mut Tensor, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor {
        fused::norm(x, Some(delta), weight, epsilon)
    }

    fn norm_back(
        &self,
        [x, weight]: [&Tensor; 2],
        epsilon: f64,
        upstream: &Tensor,
        with_weight: bool,
    ) -> (Tensor, Option<Tensor>) {
        let (_, inverse_rms) = x.internal_fused_rms_norm(weight.size(), Some(weight), epsilon);
        let [by_x, by_weight] = rms_norm_backward([upstream, x, &inverse_rms, weight], with_weight);
        (by_x, with_weight.then_some(by_weight))
    }

    fn rotate(&self, heads: &Heads) -> [Tensor; 2] {
        fused::rotate(heads)
    }

    fn rotate_back(&self, heads: &Heads, upstream: [Tensor; 3], with_norms: bool) -> (Tensor, Option<[Tensor; 2]>) {
        let (by_projected, by_norms) = fused::rotate_back(heads, &upstream, with_norms);
        let by_norms = by_norms.map(|each| each.sum_dim_intlist(0, false, None).to_kind(by_projected.kind()));
        (by_projected, by_norms.map(|both| [both.get(0), both.get(1)]))
    }

    fn gate(&self, gate_up: &Tensor) -> Tensor {
        fused::gate(gate_up)
    }

    fn gate_back(&self, gate_up: &Tensor, upstream: &Tensor) -> Tensor {
        fused::gate_back(gate_up, upstream)
    }

    fn softmax(&self, logits: &Tensor, temperature: f64, kind: Kind, with_entropy: bool) -> Softmax {
        let all = fused::softmax(logits, temperature, kind);
        Softmax { entropies: all.entropies.filter(|_| with_entropy), ..all }
    }

    fn attention(&self, parts: Vec<Part>, _: usize, device: Device) -> Box<dyn Attention> {
        Box::new(Flash::new(&parts, device))
    }

    fn replays(&self) -> bool {
        true
    }
}
