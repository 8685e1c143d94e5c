//! A micro-batch's forward pass, and its backward pass a stage at a time, so that only one stage's gradients exist at
//! once. Layers whose activations don't fit use gradient checkpointing: they keep their input, and recompute the rest.

use std::rc::Rc;

use tch::Tensor;

use crate::torch::{
    kernels::Attention,
    model::{ActivationCache, Activations, CachedRow, Gradients, Heads, PrefixTree, Rotation, Transformer},
};

/// Where a layer's activations come from.
enum Saved {
    Kept(Activations),
    /// Gradient checkpointing: they are recomputed from its input.
    Checkpointed(Tensor),
    /// They are at these places in the activation cache.
    Cached(Rc<[CachedRow]>),
}

pub struct ForwardPass<'a> {
    model: &'a Transformer,
    attention: Box<dyn Attention>,
    rotation: Rotation,
    /// For each layer not yet gone back through.
    saved: Vec<Saved>,
    /// The last layer's output.
    last: Tensor,
}

impl<'a> ForwardPass<'a> {
    /// Keeps the activations of the last `kept` layers, and the inputs of the others. With `None`, it keeps nothing.
    pub fn forward(model: &'a Transformer, tree: &PrefixTree, kept: Option<usize>) -> Self {
        let mut pass = Self::new(model, tree);
        let attend = |_, heads: &Heads, projected: &Tensor| {
            pass.attention.forward(heads.forward(projected, &pass.rotation).each_ref())
        };
        let tokens = model.indices(tree.tokens.iter().copied());
        pass.last = model.forward(&tokens, attend, |layer, activations| match kept {
            Some(kept) if model.layers.len() - layer <= kept => pass.saved.push(Saved::Kept(activations)),
            Some(_) => pass.saved.push(Saved::Checkpointed(activations.input.shallow_clone())),
            None => {}
        });
        pass
    }

    /// The forward pass that sampling has made already. `places` are those of the tree's nodes in the activation cache.
    pub fn cached(
        model: &'a Transformer,
        tree: &PrefixTree,
        cache: &ActivationCache,
        places: &Rc<[CachedRow]>,
    ) -> Self {
        let saved = model.layers.iter().map(|_| Saved::Cached(places.clone())).collect();
        Self { saved, last: cache.last(places), ..Self::new(model, tree) }
    }

    fn new(model: &'a Transformer, tree: &PrefixTree) -> Self {
        let attention = model.kernels.attention(tree.segments(0, |node| node), tree.len(), model.device);
        let rotation = model.rotation(&model.indices(tree.positions.iter().copied()));
        Self { model, attention, rotation, saved: Vec::new(), last: Tensor::new() }
    }

    /// What the LM head takes, for each node.
    pub fn hidden(&self) -> Tensor {
        self.model.norm.forward(&self.last)
    }

    /// Replaces `grad_output` with the gradient w.r.t. the stage's input. Stages go from last to first.
    pub fn backward(
        &mut self,
        stage: usize,
        grad_output: &mut Tensor,
        cache: &ActivationCache,
        gradients: &mut Gradients,
    ) {
        *grad_output = match self.model.layers.get(stage) {
            None => self.model.norm.backward(&self.last, grad_output, gradients),
            Some(layer) => {
                let activations = match self.saved.remove(stage) {
                    Saved::Kept(activations) => activations,
                    Saved::Checkpointed(input) => layer.forward_until_down_proj(&input, |heads, projected| {
                        self.attention.forward(heads.forward(projected, &self.rotation).each_ref())
                    }),
                    Saved::Cached(places) => cache.activations(stage, &places),
                };
                layer.backward(activations, (&self.rotation, &*self.attention), grad_output, gradients)
            }
        };
    }
}
