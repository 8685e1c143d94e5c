//! From a layer's fused projections to its queries, keys and values: QK-norm and RoPE, forward and backward.

use tch::Tensor;

use super::{Gradients, Rotation, operators::RmsNorm};

pub struct Heads {
    /// Of queries, of keys and of values.
    counts: [i64; 3],
    /// Of queries and of keys, with a row of their weights for each of those heads.
    norms: Option<([RmsNorm; 2], Tensor)>,
}

impl Heads {
    pub fn new(counts: [i64; 3], norms: Option<[RmsNorm; 2]>) -> Self {
        let with_rows = |norms: [RmsNorm; 2]| {
            let rows = norms[0].weight.tensor.repeat([counts[0] + counts[1], 1]);
            (norms, rows)
        };
        Self { counts, norms: norms.map(with_rows) }
    }

    /// Copies the norms' weights to their rows.
    pub fn refresh(&self) {
        if let Some((norms, rows)) = &self.norms {
            let rows = rows.split_with_sizes(&self.counts[..2], 0);
            rows.into_iter().zip(norms).for_each(|(mut rows, norm)| rows.copy_(&norm.weight.tensor));
        }
    }

    /// Each is `[tokens, heads, head_dim]`.
    pub fn forward(&self, projected: &Tensor, rotation: &Rotation) -> [Tensor; 3] {
        let mut heads = self.split(projected);
        for n in 0..2 {
            if let Some((norms, _)) = &self.norms {
                heads[n] = norms[n].forward(&heads[n]);
            }
            heads[n] = rotation.apply(&heads[n]);
        }
        heads
    }

    /// The same in fewer launches, for decoding, by [`Rotation::matrices`]. It overwrites `projected`, and returns the
    /// queries, and the keys and values as one `[2, tokens, heads, head_dim]`.
    pub fn forward_in_place(&self, projected: &Tensor, matrices: &Tensor) -> [Tensor; 2] {
        let (all, [queries, keys, _]) = (self.unflatten(projected), self.counts);
        let rotated = |all: &Tensor| all.narrow(1, 0, queries + keys);
        let normed = match &self.norms {
            // The values are normalised too, and left out after: that is cheaper than copying the others out.
            Some((norms, rows)) => rotated(&all.rms_norm(&rows.size()[1..], None::<Tensor>, norms[0].epsilon)) * rows,
            None => rotated(&all).to_dtype(all.kind(), false, true),
        };
        _ = normed.bmm_out(&rotated(&all), matrices);
        [all.narrow(1, 0, queries), all.narrow(1, queries, 2 * keys).unflatten(1, [2, keys]).transpose(0, 1)]
    }

    /// From the gradients w.r.t. the queries, keys and values to that w.r.t. the projections.
    pub fn backward(
        &self,
        projected: &Tensor,
        rotation: &Rotation,
        mut grad_output: [Tensor; 3],
        gradients: &mut Gradients,
    ) -> Tensor {
        for (n, heads) in self.split(projected)[..2].iter().enumerate() {
            grad_output[n] = rotation.backward(&grad_output[n]);
            if let Some((norms, _)) = &self.norms {
                grad_output[n] = norms[n].backward(heads, &grad_output[n], gradients);
            }
        }
        Tensor::cat(&grad_output, 1).flatten(1, 2)
    }

    fn unflatten(&self, projected: &Tensor) -> Tensor {
        projected.unflatten(1, [self.counts.iter().sum(), -1])
    }

    fn split(&self, projected: &Tensor) -> [Tensor; 3] {
        self.unflatten(projected).split_with_sizes(self.counts, 1).try_into().expect("three sizes")
    }
}
