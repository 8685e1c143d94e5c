//! The keys and values of prompts, shared by prefix. When it is full, it starts again.

use tch::Tensor;

use crate::torch::{
    model::{Transformer, TreeAttention},
    tree::PrefixTree,
};

#[derive(Default)]
pub struct PrefixCache {
    tree: PrefixTree,
    /// For each layer, `[keys or values, nodes, kv_heads, head_width]`, with room for more nodes.
    layers: Vec<Tensor>,
}

impl PrefixCache {
    pub fn len(&self) -> usize {
        self.tree.len()
    }

    /// Computes what is new in the first prompt, and in as many more as fit in one pass and in `capacity` tokens.
    /// Returns each one's nodes, and the hidden state of its last token.
    pub fn prefill<'a>(
        &mut self,
        model: &Transformer,
        prompts: impl IntoIterator<Item = &'a [u32]>,
        pass_tokens: usize,
        capacity: usize,
    ) -> (Vec<Vec<usize>>, Tensor) {
        let mut first = self.len();
        let mut paths = Vec::new();
        for prompt in prompts {
            // The last token is always computed, since hidden states aren't kept.
            let (&last, shared) = prompt.split_last().expect("prompts are not empty");
            let length = self.len() + self.tree.missing(shared) + 1;
            if !paths.is_empty() && length > capacity.min(first + pass_tokens) {
                break;
            } else if length > capacity {
                (*self, first) = (Self::default(), 0);
            }
            let mut path = self.tree.insert(shared);
            path.push(self.tree.push(path.last().copied(), last));
            paths.push(path);
        }
        self.make_room(model, first, capacity);

        let attention = TreeAttention::new(model, &self.tree, first);
        let embedded = model.embed(&self.tree.tokens[first..]);
        let hidden = model.forward(&embedded, &self.tree.positions[first..], |layer, queries, keys, values| {
            let cached = &self.layers[layer];
            cached.slice(1, first as i64, self.len() as i64, 1).copy_(&Tensor::stack(&[keys, values], 0));
            attention.attend(queries, &cached.get(0), &cached.get(1))
        });
        let hidden = hidden.index_select(0, &model.indices(paths.iter().map(|path| path[path.len() - 1] - first)));
        (paths, hidden)
    }

    /// For each layer, a prompt's `[keys or values, tokens, kv_heads, head_width]`.
    pub fn read(&self, model: &Transformer, path: &[usize]) -> impl Iterator<Item = Tensor> {
        let nodes = model.indices(path.iter().copied());
        self.layers.iter().map(move |layer| layer.index_select(1, &nodes))
    }

    fn make_room(&mut self, model: &Transformer, filled: usize, capacity: usize) {
        let held = self.layers.first().map_or(0, |layer| layer.size()[1] as usize);
        if held >= self.len() {
            return;
        }
        let config = &model.config;
        let shape = [2, (2 * held).min(capacity).max(self.len()) as i64, config.kv_heads, config.head_width];
        let mut old = std::mem::take(&mut self.layers).into_iter();
        for _ in 0..config.layers {
            let layer = Tensor::empty(shape, (model.kind, model.device));
            if let Some(old) = old.next() {
                layer.narrow(1, 0, filled as i64).copy_(&old.narrow(1, 0, filled as i64));
            }
            self.layers.push(layer);
        }
    }
}
