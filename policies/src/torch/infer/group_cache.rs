//! The keys and values of sequences that decode from one prompt. They hold, and read, that prompt once.

use tch::{Device, Kind, Tensor};

use crate::torch::model::Transformer;

struct Layer {
    /// `[kv_heads, head_width, tokens]`
    prompt_keys: Tensor,
    /// `[kv_heads, tokens, head_width]`
    prompt_values: Tensor,
    /// `[keys or values, kv_heads, sequences, capacity, head_width]`
    outputs: Tensor,
}

pub struct GroupCache {
    layers: Vec<Layer>,
    sequences: i64,
    /// The sequences began together, so they have one length and need no mask.
    length: i64,
    capacity: i64,
    max_length: i64,
}

impl GroupCache {
    /// A CPU compiles a bf16 kernel for each new shape, and here the shape changes with every token.
    pub fn kind(device: Device, compute: Kind) -> Kind {
        if device == Device::Cpu { Kind::Float } else { compute }
    }

    pub fn new(model: &Transformer, prompt: impl Iterator<Item = Tensor>, sequences: usize, max_length: usize) -> Self {
        let kind = Self::kind(model.device, model.kind);
        let (sequences, max_length) = (sequences as i64, max_length as i64);
        let capacity = max_length.min(64);
        let layer = |prompt: Tensor| Layer {
            prompt_keys: prompt.get(0).permute([1, 2, 0]).to_kind(kind).copy().contiguous(),
            prompt_values: prompt.get(1).transpose(0, 1).to_kind(kind).copy().contiguous(),
            outputs: Tensor::empty(
                [2, model.config.kv_heads, sequences, capacity, model.config.head_width],
                (kind, model.device),
            ),
        };
        Self { layers: prompt.map(layer).collect(), sequences, length: 0, capacity, max_length }
    }

    /// Makes a place for one more token in each sequence.
    pub fn lengthen(&mut self) {
        if self.length == self.capacity {
            let extra = self.capacity.min(self.max_length - self.capacity);
            self.layers.iter_mut().for_each(|layer| layer.outputs = layer.outputs.constant_pad_nd([0, 0, 0, extra]));
            self.capacity += extra;
        }
        self.length += 1;
    }

    /// Drops every sequence but those at `rows`.
    pub fn keep(&mut self, rows: &[i64]) {
        self.sequences = rows.len() as i64;
        let rows = Tensor::from_slice(rows);
        for layer in &mut self.layers {
            layer.outputs = layer.outputs.index_select(2, &rows.to(layer.outputs.device()));
        }
    }

    /// `queries` are scaled, and `[kv_heads, sequences, heads per kv head, head_width]`, as is the result.
    fn attend(&self, layer: usize, queries: &Tensor, new: &Tensor) -> Tensor {
        let Layer { prompt_keys, prompt_values, outputs } = &self.layers[layer];
        outputs.select(3, self.length - 1).copy_(new);
        let outputs = outputs.flatten(1, 2).narrow(2, 0, self.length);
        let queries = queries.contiguous();
        let (by_kv_head, by_sequence) = (queries.flatten(1, 2), queries.flatten(0, 1));
        let (together, apart) = (by_kv_head.size(), by_sequence.size());

        let on_prompt = by_kv_head.bmm(prompt_keys).view([apart[0], apart[1], -1]);
        let on_outputs = by_sequence.bmm(&outputs.get(0).transpose(1, 2));
        let weights = Tensor::cat(&[on_prompt, on_outputs], 2).softmax(2, None);
        let prompt_weights = weights.view([together[0], together[1], -1]).slice(2, 0, -self.length, 1);
        let output_weights = weights.slice(2, -self.length, None, 1);
        (prompt_weights.bmm(prompt_values).view(&apart[..]) + output_weights.bmm(&outputs.get(1))).view_as(&queries)
    }
}

/// One layer's attention for the newest token of every sequence in `groups`, which it adds to their caches.
pub fn attend(groups: &[&mut GroupCache], layer: usize, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
    let (kv_heads, head_width) = (keys.size()[1], keys.size()[2]);
    let sizes: Vec<i64> = groups.iter().map(|group| group.sequences).collect();
    let scaled = queries.to_kind(GroupCache::kind(queries.device(), queries.kind())) / (head_width as f64).sqrt();
    let scaled = scaled.unflatten(1, [kv_heads, -1]).transpose(0, 1).split_with_sizes(&sizes, 1);
    let new = Tensor::stack(&[keys, values], 0).transpose(1, 2).split_with_sizes(&sizes, 2);
    let attended: Vec<Tensor> = groups
        .iter()
        .zip(scaled.iter().zip(&new))
        .map(|(group, (scaled, new))| group.attend(layer, scaled, new))
        .collect();
    Tensor::cat(&attended, 1).transpose(0, 1).flatten(1, 2).to_kind(queries.kind())
}
