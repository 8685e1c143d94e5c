//! A micro-batch's way forward through the model's stages, and back a stage at a time, so that only one stage's
//! gradients exist at once.

use tch::Tensor;

use crate::torch::{
    kernels::Attention,
    model::{Activations, Gradients, Qkv, Rotation, Transformer},
    trail::Trail,
    tree::PrefixTree,
};

/// Where a layer's activations come from.
enum Saved {
    Whole(Activations),
    /// They are computed again from its input.
    Input(Tensor),
    /// They are these rows of the trail.
    Sampled(Tensor),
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
        let attend = |_, qkv: Qkv| pass.attention.forward(qkv);
        let tokens = model.indices(tree.tokens.iter().copied());
        pass.last = model.forward(&tokens, &pass.rotation, attend, |layer, activations| match kept {
            Some(kept) if model.layers.len() - layer <= kept => pass.saved.push(Saved::Whole(activations)),
            Some(_) => pass.saved.push(Saved::Input(activations[0].shallow_clone())),
            None => {}
        });
        pass
    }

    /// The forward pass that sampling has made already, if the trail has all of it.
    pub fn sampled(model: &'a Transformer, tree: &PrefixTree, trail: &Trail) -> Option<Self> {
        let rows = trail.find(model, &tree.digests)?;
        let saved = model.layers.iter().map(|_| Saved::Sampled(rows.shallow_clone())).collect();
        Some(Self { saved, last: trail.last(&rows), ..Self::new(model, tree) })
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
    pub fn back(&mut self, stage: usize, upstream: &mut Tensor, trail: &Trail) -> Gradients {
        let mut gradients = Gradients::new();
        *upstream = match self.model.layers.get(stage) {
            None => self.model.norm.back(&self.last, upstream, &mut gradients),
            Some(layer) => {
                let activations = match self.saved.remove(stage) {
                    Saved::Whole(activations) => activations,
                    Saved::Input(input) => layer.begin(&input, &self.rotation, |qkv| self.attention.forward(qkv)),
                    Saved::Sampled(rows) => trail.activations(stage, &rows),
                };
                layer.back(activations, (&self.rotation, &*self.attention), upstream, &mut gradients)
            }
        };
        gradients.sort_by_key(|(number, _)| *number);
        gradients
    }
}
