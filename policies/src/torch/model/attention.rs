//! Attention over a prefix tree, a block at a time, for prefilling, grading and training alike.

use tch::Tensor;

use super::Transformer;
use crate::torch::tree::PrefixTree;

pub struct TreeAttention {
    rows: Vec<i64>,
    key_counts: Vec<i64>,
    /// All the blocks' keys, gathered at once so that the backward pass scatters once.
    keys: Tensor,
    /// Added to the scores. Absent for a plain causal block.
    masks: Vec<Option<Tensor>>,
}

impl TreeAttention {
    /// For the nodes from `first` on.
    pub fn new(model: &Transformer, tree: &PrefixTree, first: usize) -> Self {
        let blocks = tree.blocks(first);
        let mask = |visible: &Vec<bool>, rows: usize| {
            let visible = Tensor::from_slice(visible).view([rows as i64, -1]).to(model.device);
            Tensor::full(visible.size(), f64::NEG_INFINITY, (model.kind, model.device)).masked_fill_(&visible, 0.0)
        };
        Self {
            rows: blocks.iter().map(|block| block.rows.len() as i64).collect(),
            key_counts: blocks.iter().map(|block| block.keys.len() as i64).collect(),
            keys: model.indices(blocks.iter().flat_map(|block| block.keys.iter().copied())),
            masks: blocks.iter().map(|block| Some(mask(block.visible.as_ref()?, block.rows.len()))).collect(),
        }
    }

    /// `queries` are those of the nodes from `first` on. `keys` and `values` cover the whole tree.
    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
        let queries = queries.split_with_sizes(&self.rows, 0);
        let [keys, values] =
            [keys, values].map(|all| all.index_select(0, &self.keys).split_with_sizes(&self.key_counts, 0));
        let attend = |(block, mask): (usize, &Option<Tensor>)| {
            let [queries, keys, values] = [&queries, &keys, &values].map(|all| all[block].unsqueeze(0).transpose(1, 2));
            // On a GPU, the kernel that takes a mask without holding every score wants a key for each query head.
            let [keys, values] = [keys, values].map(|shared| match mask {
                Some(mask) if mask.device().is_cuda() => {
                    shared.repeat_interleave_self_int(queries.size()[1] / shared.size()[1], 1, None)
                }
                _ => shared,
            });
            Tensor::scaled_dot_product_attention(
                &queries,
                &keys,
                &values,
                mask.as_ref(),
                0.0,
                mask.is_none(),
                None,
                true,
            )
            .transpose(1, 2)
            .squeeze_dim(0)
        };
        Tensor::cat(&self.masks.iter().enumerate().map(attend).collect::<Vec<_>>(), 0)
    }
}
