//! A micro-batch's way forward through the model's stages, and back a stage at a time, so that only one stage's
//! gradients exist at once.

use std::rc::Rc;

use tch::Tensor;

use crate::torch::{
    kernels::Attention,
    model::{Activations, Gradients, Heads, Rotation, Transformer},
    trail::{Place, Trail},
    tree::PrefixTree,
};

/// Where a layer's activations come from.
enum Saved {
    Whole(Activations),
    /// They are computed again from its input.
    Input(Tensor),
    /// They are at these places in the trail.
    Sampled(Rc<[Place]>),
}

pub struct Pass<'a> {
    model: &'a Transformer,
    attention: Box<dyn Attention>,
    rotation: Rotation,
    /// For each layer not yet gone back through.
    saved: Vec<Saved>,
    /// The last layer's output.
    last: Tensor,
}

impl<'a> Pass<'a> {
    /// Keeps the activations of the last `kept` layers, and the inputs of the others. With `None`, it keeps nothing.
    pub fn forward(model: &'a Transformer, tree: &PrefixTree, kept: Option<usize>) -> Self {
        let mut pass = Self::new(model, tree);
        let attend = |_, heads: &Heads, projected: &Tensor| {
            pass.attention.forward(heads.forward(projected, &pass.rotation).each_ref())
        };
        let tokens = model.indices(tree.tokens.iter().copied());
        pass.last = model.forward(&tokens, attend, |layer, activations| match kept {
            Some(kept) if model.layers.len() - layer <= kept => pass.saved.push(Saved::Whole(activations)),
            Some(_) => pass.saved.push(Saved::Input(activations[0].shallow_clone())),
            None => {}
        });
        pass
    }

    /// The forward pass that sampling has made already. `places` are those of the tree's nodes in the trail.
    pub fn sampled(model: &'a Transformer, tree: &PrefixTree, trail: &Trail, places: &Rc<[Place]>) -> Self {
        let saved = model.layers.iter().map(|_| Saved::Sampled(places.clone())).collect();
        Self { saved, last: trail.last(places), ..Self::new(model, tree) }
    }

    fn new(model: &'a Transformer, tree: &PrefixTree) -> Self {
        let attention = model.kernels.attention(tree.parts(0, |node| node), tree.len(), model.device);
        let rotation = model.rotation(&model.indices(tree.positions.iter().copied()));
        Self { model, attention, rotation, saved: Vec::new(), last: Tensor::new() }
    }

    /// What the output head takes, for each node.
    pub fn hidden(&self) -> Tensor {
        self.model.norm.forward(&self.last)
    }

    /// Takes `upstream` from the gradient by a stage's output to that by its input. Stages go from last to first.
    pub fn back(&mut self, stage: usize, upstream: &mut Tensor, trail: &Trail, gradients: &mut Gradients) {
        *upstream = match self.model.layers.get(stage) {
            None => self.model.norm.back(&self.last, upstream, gradients),
            Some(layer) => {
                let activations = match self.saved.remove(stage) {
                    Saved::Whole(activations) => activations,
                    Saved::Input(input) => layer.begin(&input, |heads, projected| {
                        self.attention.forward(heads.forward(projected, &self.rotation).each_ref())
                    }),
                    Saved::Sampled(places) => trail.activations(stage, &places),
                };
                layer.back(activations, (&self.rotation, &*self.attention), upstream, gradients)
            }
        };
    }
}
