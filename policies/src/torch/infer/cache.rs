//! The keys and values of every cached token, by slot. It grows as slots come into use.

use tch::Tensor;

use crate::torch::model::{Qkv, Transformer};

#[derive(Default)]
pub struct Cache {
    /// Keys and values, each `[slots, kv_heads, head_width]`.
    layers: Vec<[Tensor; 2]>,
}

impl Cache {
    /// Changes whenever the tensors move.
    pub fn slots(&self) -> usize {
        self.layers.first().map_or(0, |[keys, _]| keys.size()[0] as usize)
    }

    pub fn make_room(&mut self, model: &Transformer, [needed, most]: [usize; 2]) {
        let held = self.slots();
        if held >= needed {
            return;
        }
        let shape = [(2 * needed).min(most) as i64, model.config.kv_heads, model.config.head_width];
        let mut old = std::mem::take(&mut self.layers).into_iter().flatten();
        let mut larger = |_| {
            let all = Tensor::empty(shape, (model.kind, model.device));
            old.next().inspect(|old| all.narrow(0, 0, held as i64).copy_(old));
            all
        };
        self.layers = model.layers.iter().map(|_| std::array::from_fn(&mut larger)).collect();
    }

    pub fn layer(&self, layer: usize) -> &[Tensor; 2] {
        &self.layers[layer]
    }

    /// Stores a layer's new keys and values, and puts all of that layer's in their place.
    pub fn add<'a>(&'a self, layer: usize, slots: &Tensor, [queries, keys, values]: Qkv<'a>) -> Qkv<'a> {
        let [all_keys, all_values] = &self.layers[layer];
        _ = all_keys.shallow_clone().index_copy_(0, slots, keys);
        _ = all_values.shallow_clone().index_copy_(0, slots, values);
        [queries, all_keys, all_values]
    }
}
