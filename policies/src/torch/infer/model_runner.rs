//! Runs the batches that the scheduler plans, and owns the KV cache's tensors.

use anyhow::Result;
use tch::Tensor;

use super::{cuda_graph::DecodeGraph, forward_batch::ForwardBatch, kv_cache::KvCache, pages::PageAllocator};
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
        let attention = model.kernels.attention(batch.segments, batch.tokens.len(), model.device);
        let [tokens, positions, slots] = [batch.tokens, batch.positions, batch.slots].map(|all| model.indices(all));
        let rotation = model.rotation(&positions);
        let attend = |layer, heads: &Heads, projected: &Tensor| {
            let [queries, keys, values] = heads.forward(projected, &rotation);
            let [keys, values] = self.kv_cache.write(layer, &slots, [&keys, &values]);
            attention.forward([&queries, &keys, &values])
        };
        let last = model.forward(&tokens, attend, |_, activations| {
            layers.extend(activation_cache.is_some().then_some(activations));
        });
        if let Some(activation_cache) = activation_cache {
            activation_cache.keep(batch.hashes, layers, &last);
        }
        last
    }

    /// The logits after each token of a pass that has no causal segment.
    pub fn decode(
        &mut self,
        model: &Transformer,
        batch: ForwardBatch,
        pages: &PageAllocator,
        activation_cache: Option<&mut ActivationCache>,
    ) -> Result<Tensor> {
        if !model.kernels.supports_cuda_graphs() {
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
