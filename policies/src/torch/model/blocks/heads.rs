//! From a layer's fused projections to its queries, keys and values: QK-norm and RoPE, forward and backward.

use anyhow::Result;
use tch::Tensor;

use super::{AttentionConfig, Gradients, RmsNorm, Rotation};
use crate::torch::model::loader::Loader;

pub struct Heads {
    /// Of queries, of keys and of values.
    counts: [i64; 3],
    /// Of queries and of keys.
    norms: Option<[RmsNorm; 2]>,
    /// Where each head is normalised alone, a row of gains for each head of queries and of keys.
    gains: Option<Tensor>,
    /// Which of a pass's rotations and masks are this layer's.
    rotation: Option<usize>,
    pub mask: usize,
}

/// `heads` as rows that are as wide as the norm.
fn rows_for(norm: &RmsNorm, heads: &Tensor) -> Tensor {
    heads.reshape([heads.size()[0], -1, norm.config.size])
}

fn normed(norm: &RmsNorm, heads: &Tensor) -> Tensor {
    norm.forward(&rows_for(norm, heads)).view_as(heads)
}

impl Heads {
    pub fn load(loader: &mut Loader, config: &AttentionConfig) -> Result<Self> {
        let counts = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads];
        let norms = match &config.qk_norms {
            Some([queries, keys]) => Some([loader.norm(queries)?, loader.norm(keys)?]),
            None => None,
        };
        let by_head = norms.as_ref().filter(|[queries, _]| queries.config.size == config.head_dim);
        Ok(Self {
            counts,
            gains: by_head.map(|[queries, _]| queries.gain().repeat([counts[0] + counts[1], 1])),
            norms,
            rotation: loader.config.ropes().into_iter().position(|rope| Some(rope) == config.rope.as_ref()),
            mask: loader
                .config
                .windows()
                .into_iter()
                .position(|window| window == config.sliding_window)
                .expect("is listed"),
        })
    }

    /// Copies the norms' gains to their rows.
    pub fn refresh(&self) {
        self.norms.iter().flatten().for_each(RmsNorm::refresh);
        let rows = self.gains.iter().flat_map(|gains| gains.split_with_sizes(&self.counts[..2], 0));
        rows.zip(self.norms.iter().flatten()).for_each(|(mut rows, norm)| rows.copy_(norm.gain()));
    }

    /// Each is `[tokens, heads, head_dim]`.
    pub fn forward(&self, projected: &Tensor, rotations: &[Rotation]) -> [Tensor; 3] {
        let mut heads = self.split(projected);
        for n in 0..2 {
            if let Some(norms) = &self.norms {
                heads[n] = normed(&norms[n], &heads[n]);
            }
            if let Some(own) = self.rotation {
                heads[n] = rotations[own].apply(&heads[n]);
            }
        }
        heads
    }

    /// The same in fewer launches, for decoding, by each [`Rotation::matrices`]. It overwrites `projected`, and returns
    /// the queries, and the keys and values as one `[2, tokens, heads, head_dim]`.
    pub fn forward_in_place(&self, projected: &Tensor, matrices: &[Tensor]) -> [Tensor; 2] {
        let (all, [queries, keys, _]) = (self.unflatten(projected), self.counts);
        let rotated = |all: &Tensor| all.narrow(1, 0, queries + keys);
        let normed = match (&self.norms, &self.gains) {
            // The values are normalised too, and left out after: that is cheaper than copying the others out.
            (Some([norm, _]), Some(gains)) => {
                rotated(&all.rms_norm([norm.config.size], None::<Tensor>, norm.config.epsilon)) * gains
            }
            (Some(norms), None) => {
                let heads = self.split(projected);
                Tensor::cat(&[0, 1].map(|n| normed(&norms[n], &heads[n])), 1)
            }
            (None, _) => rotated(&all).to_dtype(all.kind(), false, true),
        };
        match self.rotation {
            Some(own) => _ = normed.bmm_out(&rotated(&all), &matrices[own]),
            None => rotated(&all).copy_(&normed),
        }
        [all.narrow(1, 0, queries), all.narrow(1, queries, 2 * keys).unflatten(1, [2, keys]).transpose(0, 1)]
    }

    /// From the gradients w.r.t. the queries, keys and values to that w.r.t. the projections.
    pub fn backward(
        &self,
        projected: &Tensor,
        rotations: &[Rotation],
        mut grad_output: [Tensor; 3],
        gradients: &mut Gradients,
    ) -> Tensor {
        for (n, heads) in self.split(projected)[..2].iter().enumerate() {
            if let Some(own) = self.rotation {
                grad_output[n] = rotations[own].backward(&grad_output[n]);
            }
            if let Some(norms) = &self.norms {
                let [rows, grad_rows] = [heads, &grad_output[n]].map(|all| rows_for(&norms[n], all));
                grad_output[n] = norms[n].backward(&rows, &grad_rows, gradients).view_as(heads);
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
