//! Decoding at a fixed shape, from one buffer of inputs. A GPU captures it as a CUDA graph, and then launches a whole
//! pass by one call. Any other device runs the same computation each time.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{forward_batch::ForwardBatch, kv_cache::KvCache, pages::PageAllocator};
use crate::torch::{
    binding::cuda::{self, Graph},
    kernels::{PagedAttention, PagedShape},
    model::{AttentionConfig, Heads, Rotation, Transformer, within_window},
};

pub struct DecodeGraph {
    /// For each of the model's windows. They have as many rows.
    shapes: Vec<PagedShape>,
    /// With the logits that it writes.
    graph: Option<(Graph, Tensor)>,
    /// The tokens, their positions and their slots, and then each window's description.
    inputs: Tensor,
}

impl DecodeGraph {
    /// `latest` must be emptied whenever the KV cache moves. The logits last until the next call.
    pub fn run(
        latest: &mut Option<Self>,
        model: &Transformer,
        cache: &KvCache,
        batch: &ForwardBatch,
    ) -> Result<Tensor> {
        let masks = model.windows.iter().map(|&window| within_window(&batch.segments, &batch.positions, window));
        let masks = Vec::from_iter(masks);
        let needed = Vec::from_iter(masks.iter().map(|segments| PagedShape::of(segments, batch.tokens.len())));
        latest.take_if(|graph| !(0..masks.len()).all(|n| graph.shapes[n].suits(needed[n], &masks[n])));
        let shapes = latest.as_ref().map_or(needed, |graph| graph.shapes.clone());
        let lists = [(&batch.tokens, 0), (&batch.positions, 0), (&batch.slots, PageAllocator::PAD_SLOT)];
        let rows = shapes[0].rows;
        let filled =
            lists.into_iter().flat_map(|(own, padding)| (0..rows).map(move |n| *own.get(n).unwrap_or(&padding)));
        let described = shapes.iter().zip(&masks).flat_map(|(shape, segments)| shape.describe(segments));
        let inputs: Vec<i64> = filled.map(|value| value as i64).chain(described).collect();
        let empty = || Tensor::empty([inputs.len() as i64], (Kind::Int64, model.device));
        let graph = latest.get_or_insert_with(|| Self { shapes, graph: None, inputs: empty() });
        graph.inputs.copy_(&Tensor::from_slice(&inputs));
        Ok(graph.logits(model, cache)?.narrow(0, 0, batch.tokens.len() as i64))
    }

    fn logits(&mut self, model: &Transformer, cache: &KvCache) -> Result<Tensor> {
        if let Some((graph, logits)) = &self.graph {
            // SAFETY: it uses `self.inputs`, the model's weights, which change only in place, and the KV cache, which
            // `ModelRunner` moves or frees only after it has dropped this graph.
            unsafe { graph.replay() }?;
            return Ok(logits.shallow_clone());
        }
        // This also lets the libraries set themselves up, which they can't do during a capture.
        let logits = self.compute(model, cache);
        if model.device.is_cuda() {
            // Earlier graphs' memory is still held, and can't be given back during a capture.
            cuda::empty_cache()?;
            self.graph = Some(Graph::capture(|| self.compute(model, cache))?);
        }
        Ok(logits)
    }

    fn compute(&self, model: &Transformer, cache: &KvCache) -> Tensor {
        let rows = self.shapes[0].rows as i64;
        let [tokens, positions, slots] = [0, 1, 2].map(|list| self.inputs.narrow(0, list * rows, rows));
        let AttentionConfig { num_attention_heads, num_key_value_heads, .. } = model.config.layers[0].attention.block;
        let lengths = Vec::from_iter(self.shapes.iter().map(|shape| shape.description_length()));
        let descriptions = self.inputs.slice(0, 3 * rows, None, 1).split_with_sizes(lengths, 0);
        let mask =
            |(shape, description)| PagedAttention::new(shape, description, num_attention_heads / num_key_value_heads);
        let masks = Vec::from_iter(self.shapes.iter().copied().zip(&descriptions).map(mask));
        let matrices = Vec::from_iter(model.rotations(&positions).iter().map(Rotation::matrices));
        let attend = |layer, heads: &Heads, projected: &Tensor| {
            let [queries, new] = heads.forward_in_place(projected, &matrices);
            let [keys, values] = cache.write_stacked(layer, &slots, &new);
            masks[heads.mask].forward([&queries, &keys, &values])
        };
        model.logits(&model.forward(&tokens, attend, |_, _| ()))
    }
}
