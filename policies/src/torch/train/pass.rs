//! A micro-batch's way forward through the model's stages, and back a stage at a time, so that only one stage's
//! gradients exist at once.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};

use crate::torch::{
    model::{Rotation, Transformer, TreeAttention},
    tree::PrefixTree,
};

/// A pass whose activations would take more is recomputed, unless the scenario says otherwise.
const MOST_KEPT_BYTES: usize = 8 << 30;

pub struct Pass<'a> {
    model: &'a Transformer,
    attention: TreeAttention,
    rotation: Rotation,
    /// For each stage not yet gone back through, its input, and its output unless that is to be computed again.
    stages: Vec<(Tensor, Option<Tensor>)>,
}

impl<'a> Pass<'a> {
    /// Also returns the hidden state of each node.
    pub fn forward(model: &'a Transformer, tree: &PrefixTree, recompute: Option<bool>) -> (Self, Tensor) {
        let recompute = recompute.unwrap_or(tree.len() * model.activation_bytes() > MOST_KEPT_BYTES);
        let (attention, rotation) = (TreeAttention::new(model, tree, 0), model.rotation(&tree.positions));
        let mut pass = Self { model, attention, rotation, stages: Vec::new() };
        let mut x = model.embed(&tree.tokens);
        for stage in 0..model.stages.len() {
            let input = x.set_requires_grad(true);
            // Recorded even if it is then dropped, so that both computations take the same kernels.
            let output = pass.record(stage, &input);
            x = output.detach();
            pass.stages.push((input, (!recompute).then_some(output)));
        }
        (pass, x)
    }

    /// Takes `upstream` from the gradient by the last remaining stage's output to that by its input. Returns the
    /// gradients of that stage's parameters.
    pub fn back(&mut self, upstream: &mut Tensor) -> Result<Vec<Tensor>> {
        let (input, output) = self.stages.pop().context("no stage is left")?;
        let stage = self.stages.len();
        let output = output.unwrap_or_else(|| self.record(stage, &input));
        let loss = tch::with_grad(|| (output * &*upstream).sum(Kind::Float));
        let weights = self.model.parameters[self.model.stages[stage].clone()].iter().map(|(_, tensor)| tensor);
        let wanted: Vec<&Tensor> = [&input].into_iter().chain(weights).collect();
        let mut gradients = Tensor::f_run_backward(&[loss], &wanted, false, false)?;
        *upstream = gradients.remove(0);
        Ok(gradients)
    }

    fn record(&self, stage: usize, input: &Tensor) -> Tensor {
        let attend = |queries: &Tensor, keys: &Tensor, values: &Tensor| self.attention.attend(queries, keys, values);
        tch::with_grad(|| self.model.stage(stage, input, &self.rotation, attend))
    }
}
