//! Runs the batches that the scheduler plans, and owns the KV cache's tensors.

use anyhow::Result;
use tch::Tensor;

use super::{
    cuda_graph::DecodeGraph,
    forward_batch::{ForwardBatch, Wanted},
    kv_cache::KvCache,
    pages::PageAllocator,
};
use crate::torch::model::{ActivationCache, Heads, Transformer};

#[derive(Default)]
pub struct ModelRunner {
    /// It holds addresses in the KV cache, so it is dropped first.
    decode_graph: Option<DecodeGraph>,
    kv_cache: KvCache,
}

impl ModelRunner {
    /// The last layer's output for each token.
    pub fn run(
        &mut self,
        model: &Transformer,
        batch: ForwardBatch,
        pages: &PageAllocator,
        activation_cache: Option<&mut ActivationCache>,
    ) -> Tensor {
        self.reserve(model, pages);
        let activation_cache = activation_cache.and_then(|cache| cache.offer(batch.tokens.len()));
        let mut layers = Vec::new();
        let attention = model.attention(&batch.segments, &batch.positions);
        let [tokens, slots] = [batch.tokens, batch.slots].map(|all| model.indices(all));
        let attend = |layer, heads: &Heads, projected: &Tensor| {
            attention.masks[heads.mask]
                .forward(self.store(layer, &slots, heads.forward(projected, &attention.rotations)).each_ref())
        };
        let last = model.forward(&tokens, attend, |_, activations| {
            layers.extend(activation_cache.is_some().then_some(activations));
        });
        if let Some(activation_cache) = activation_cache {
            activation_cache.keep(batch.hashes, layers, &last);
        }
        last
    }

    /// The last layer's output for the tokens that are wanted.
    pub fn run_for(
        &mut self,
        Wanted { rows, depth }: Wanted,
        model: &Transformer,
        batch: ForwardBatch,
        pages: &PageAllocator,
    ) -> Tensor {
        self.reserve(model, pages);
        let all = model.attention(&batch.segments, &batch.positions);
        let few =
            model.attention(&batch.segments_of(&rows), &Vec::from_iter(rows.iter().map(|&row| batch.positions[row])));
        let [tokens, slots, rows] = [batch.tokens, batch.slots, rows].map(|all| model.indices(all));
        model.forward_at(&tokens, &rows, depth, |layer, heads, projected| {
            let [queries, keys, values] = self.store(layer, &slots, heads.forward(projected, &all.rotations));
            let (attention, queries) =
                if layer < depth { (&all, queries) } else { (&few, queries.index_select(0, &rows)) };
            attention.masks[heads.mask].forward([&queries, &keys, &values])
        })
    }

    /// Returns the queries, with all the layer's keys and values in place of the new ones.
    fn store(&self, layer: usize, slots: &Tensor, [queries, keys, values]: [Tensor; 3]) -> [Tensor; 3] {
        let [keys, values] = self.kv_cache.write(layer, slots, [&keys, &values]);
        [queries, keys, values]
    }

    /// The logits after each token of a pass that has no causal segment.
    pub fn decode(
        &mut self,
        model: &Transformer,
        batch: ForwardBatch,
        pages: &PageAllocator,
        activation_cache: Option<&mut ActivationCache>,
    ) -> Result<Tensor> {
        if !model.decodes_by_graph() {
            return Ok(model.logits(&self.run(model, batch, pages, activation_cache)));
        }
        self.reserve(model, pages);
        DecodeGraph::run(&mut self.decode_graph, model, &self.kv_cache, &batch)
    }

    fn reserve(&mut self, model: &Transformer, pages: &PageAllocator) {
        if self.kv_cache.slots() < pages.slots()[0] {
            self.decode_graph = None;
            self.kv_cache.reserve(model, pages.slots());
        }
    }
}
