//! The KV cache: the keys and values of every cached token, by slot. It grows as slots come into use.

use tch::Tensor;

use crate::torch::model::Transformer;

#[derive(Default)]
pub struct KvCache {
    /// Keys and then values, as one `[2, slots, kv_heads, head_dim]`.
    layers: Vec<Tensor>,
}

impl KvCache {
    /// Changes whenever the tensors move.
    pub fn slots(&self) -> usize {
        self.layers.first().map_or(0, |layer| layer.size()[1] as usize)
    }

    pub fn reserve(&mut self, model: &Transformer, [needed, max]: [usize; 2]) {
        let held = self.slots();
        if held >= needed {
            return;
        }
        let shape = [2, (2 * needed).min(max) as i64, model.config.num_key_value_heads, model.config.head_dim];
        let mut old = std::mem::take(&mut self.layers).into_iter();
        let larger = |_| {
            let all = Tensor::empty(shape, (model.kind, model.device));
            old.next().inspect(|old| all.narrow(1, 0, held as i64).copy_(old));
            all
        };
        self.layers = model.layers.iter().map(larger).collect();
    }

    /// Stores a layer's new keys and values, and returns all of that layer's.
    pub fn write(&self, layer: usize, slots: &Tensor, new: [&Tensor; 2]) -> [Tensor; 2] {
        [0, 1].map(|n| self.layers[layer].get(n as i64).index_copy_(0, slots, new[n]))
    }

    /// The same in one launch, for keys and values that are one tensor.
    pub fn write_stacked(&self, layer: usize, slots: &Tensor, new: &Tensor) -> [Tensor; 2] {
        let both = self.layers[layer].shallow_clone().index_copy_(1, slots, new);
        [both.get(0), both.get(1)]
    }
}
