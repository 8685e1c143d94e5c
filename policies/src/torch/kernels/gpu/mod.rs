//! The kernels of a GPU: libtorch's own operators. None of them waits for the device.

mod flash;
mod stand_ins;
mod varlen;

use tch::{Device, Kind, Tensor};

use self::flash::Flash;
pub use self::flash::{Paged, PagedShape};
use super::{Attention, Kernels, Part, Softmax};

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

    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Tensor {
        x.rms_norm(weight.size(), Some(weight), epsilon)
    }

    fn norm_back(&self, x: &Tensor, weight: &Tensor, epsilon: f64, upstream: &Tensor) -> [Tensor; 2] {
        // Autograd picks the device's own backward kernel.
        let [x, weight] = [x, weight].map(|tensor| tensor.detach().set_requires_grad(true));
        let loss = tch::with_grad(|| (self.norm(&x, &weight, epsilon) * upstream).sum(None));
        Tensor::run_backward(&[loss], &[x, weight], false, false).try_into().expect("one for each")
    }

    fn rotate(&self, heads: &Tensor, cos: &Tensor, signed_sin: &Tensor) -> Tensor {
        let halves_swapped = heads.unflatten(-1, [2, -1]).flip([-2]).flatten(-2, -1);
        (heads * cos).addcmul_(&halves_swapped, signed_sin)
    }

    fn gate(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu() * &halves[1]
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
