//! Decoding at a fixed shape, from one buffer of inputs. A GPU captures it as a CUDA graph, and then launches a whole
//! pass by one call. Any other device runs the same computation each time.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{cache::Cache, pages::Pages, runner::Pass};
use crate::torch::{
    binding::cuda::{self, Graph},
    kernels::{Paged, PagedShape},
    model::{Heads, Transformer},
};

pub struct Replay {
    shape: PagedShape,
    /// With the logits that it writes.
    graph: Option<(Graph, Tensor)>,
    /// The tokens, their positions and their slots, and then the attention's description.
    inputs: Tensor,
}

impl Replay {
    /// `latest` must be emptied whenever the cache moves. The logits last until the next call.
    pub fn run(latest: &mut Option<Self>, model: &Transformer, cache: &Cache, pass: &Pass) -> Result<Tensor> {
        let needed = PagedShape::of(&pass.parts, pass.tokens.len());
        latest.take_if(|replay| !replay.shape.suits(needed, &pass.parts));
        let shape = latest.as_ref().map_or(needed, |replay| replay.shape);
        let lists = [(&pass.tokens, 0), (&pass.positions, 0), (&pass.slots, Pages::SPARE_SLOT)];
        let filled =
            lists.into_iter().flat_map(|(own, filling)| (0..shape.rows).map(move |n| *own.get(n).unwrap_or(&filling)));
        let inputs: Vec<i64> = filled.map(|value| value as i64).chain(shape.describe(&pass.parts)).collect();
        let empty = || Tensor::empty([inputs.len() as i64], (Kind::Int64, model.device));
        let replay = latest.get_or_insert_with(|| Self { shape, graph: None, inputs: empty() });
        replay.inputs.copy_(&Tensor::from_slice(&inputs));
        Ok(replay.logits(model, cache)?.narrow(0, 0, pass.tokens.len() as i64))
    }

    fn logits(&mut self, model: &Transformer, cache: &Cache) -> Result<Tensor> {
        if let Some((graph, logits)) = &self.graph {
            // SAFETY: it uses the inputs, the model's weights, which change only in place, and the cache.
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

    fn compute(&self, model: &Transformer, cache: &Cache) -> Tensor {
        let rows = self.shape.rows as i64;
        let [tokens, positions, slots] = [0, 1, 2].map(|list| self.inputs.narrow(0, list * rows, rows));
        let sharing = model.config.heads / model.config.kv_heads;
        let attention = Paged::new(self.shape, &self.inputs.slice(0, 3 * rows, None, 1), sharing);
        let matrices = model.rotation(&positions).matrices();
        let attend = |layer, heads: &Heads, projected: &Tensor| {
            let [queries, new] = heads.forward_in_place(projected, &matrices);
            let [keys, values] = cache.add_both(layer, &slots, &new);
            attention.forward([&queries, &keys, &values])
        };
        model.logits(&model.forward(&tokens, attend, |_, _| ()))
    }
}
