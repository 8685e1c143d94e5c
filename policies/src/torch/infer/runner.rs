//! Runs the passes that the scheduler plans.

use anyhow::Result;
use tch::Tensor;

use super::{cache::Cache, pages::Pages, replay::Replay};
use crate::torch::{
    kernels::Part,
    model::{Heads, Transformer},
    trail::Trail,
    tree::Digest,
};

/// New tokens, and their attention, whose keys are slots of the cache.
#[derive(Default)]
pub struct Pass {
    pub tokens: Vec<usize>,
    pub positions: Vec<usize>,
    pub slots: Vec<usize>,
    pub digests: Vec<Digest>,
    pub parts: Vec<Part>,
}

#[derive(Default)]
pub struct Runner {
    /// It holds addresses in the cache, so it is dropped first.
    replay: Option<Replay>,
    cache: Cache,
}

impl Runner {
    /// The last layer's output for each token.
    pub fn run(&mut self, model: &Transformer, pass: Pass, pages: &Pages, trail: Option<&mut Trail>) -> Tensor {
        self.make_room(model, pages);
        let (trail, mut layers) = (trail.and_then(|trail| trail.offer(pass.tokens.len())), Vec::new());
        let attention = model.kernels.attention(pass.parts, pass.tokens.len(), model.device);
        let [tokens, positions, slots] = [pass.tokens, pass.positions, pass.slots].map(|all| model.indices(all));
        let rotation = model.rotation(&positions);
        let attend = |layer, heads: &Heads, projected: &Tensor| {
            let [queries, keys, values] = heads.forward(projected, &rotation);
            let [keys, values] = self.cache.add(layer, &slots, [&keys, &values]);
            attention.forward([&queries, &keys, &values])
        };
        let last = model.forward(&tokens, attend, |_, activations| {
            layers.extend(trail.is_some().then_some(activations));
        });
        if let Some(trail) = trail {
            trail.keep(pass.digests, layers, &last);
        }
        last
    }

    /// The logits after each token of a pass that has no causal part.
    pub fn decode(
        &mut self,
        model: &Transformer,
        pass: Pass,
        pages: &Pages,
        trail: Option<&mut Trail>,
    ) -> Result<Tensor> {
        if !model.kernels.replays() {
            return Ok(model.logits(&self.run(model, pass, pages, trail)));
        }
        self.make_room(model, pages);
        Replay::run(&mut self.replay, model, &self.cache, &pass)
    }

    fn make_room(&mut self, model: &Transformer, pages: &Pages) {
        if self.cache.slots() < pages.slots()[0] {
            self.replay = None;
            self.cache.make_room(model, pages.slots());
        }
    }
}
