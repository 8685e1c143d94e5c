//! The output head, forward and backward, in chunks, so that memory doesn't follow tokens × vocabulary.

use std::collections::BTreeMap;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{batch::Placed, objective::Objective};
use crate::torch::{
    grammar::{Allowed, Grammars, log_probs},
    model::Transformer,
};

struct Target {
    node: usize,
    token: u32,
    sampled_log_prob: f32,
    advantage: f64,
}

#[derive(Default)]
struct Chunk {
    targets: Vec<Target>,
    allowed: Vec<Allowed>,
}

/// The bits of a temperature, and whether there is a grammar: what the tokens of a chunk have in common.
type Setting = (u64, bool);

pub struct Head<'a> {
    model: &'a Transformer,
    hidden: Tensor,
    /// The loss's gradient by `hidden`.
    upstream: Tensor,
    weight_gradient: &'a mut Tensor,
    objective: &'a mut Objective,
    chunk_tokens: usize,
    filling: BTreeMap<Setting, Chunk>,
}

impl<'a> Head<'a> {
    pub fn new(
        model: &'a Transformer,
        hidden: &Tensor,
        weight_gradient: &'a mut Tensor,
        objective: &'a mut Objective,
        most_logits: usize,
    ) -> Self {
        Self {
            hidden: hidden.detach(),
            upstream: Tensor::zeros(hidden.size(), (Kind::Float, model.device)),
            chunk_tokens: (most_logits / model.config.vocabulary as usize).max(1),
            filling: BTreeMap::new(),
            model,
            weight_gradient,
            objective,
        }
    }

    pub fn add(&mut self, sample: &Placed, grammars: &mut Grammars) -> Result<()> {
        let &Placed { tokens, advantage, ref nodes } = sample;
        let mut constraint = grammars.start(tokens.grammar.as_ref())?;
        let setting = (tokens.temperature.to_bits(), constraint.is_some());
        let mut previous = None;
        for ((&node, &token), &sampled_log_prob) in nodes.iter().zip(&tokens.output).zip(&tokens.log_probs) {
            let allowed = constraint.as_mut().map(|constraint| constraint.allowed_after(previous)).transpose()?;
            previous = Some(token);
            if allowed.as_ref().is_some_and(|allowed| allowed.num_set() == 1) {
                // The grammar forced it: its probability is 1 whatever the weights.
                self.objective.token(0.0, sampled_log_prob, advantage);
                continue;
            }
            let chunk = self.filling.entry(setting).or_default();
            chunk.targets.push(Target { node, token, sampled_log_prob, advantage });
            chunk.allowed.extend(allowed);
            if chunk.targets.len() == self.chunk_tokens {
                let full = std::mem::take(chunk);
                self.backpropagate(setting, full)?;
            }
        }
        Ok(())
    }

    /// Returns the loss's gradient by the hidden states.
    pub fn finish(mut self) -> Result<Tensor> {
        for (setting, chunk) in
            std::mem::take(&mut self.filling).into_iter().filter(|(_, chunk)| !chunk.targets.is_empty())
        {
            self.backpropagate(setting, chunk)?;
        }
        Ok(self.upstream.to_kind(self.model.kind))
    }

    fn backpropagate(&mut self, (temperature, _): Setting, Chunk { targets, allowed }: Chunk) -> Result<()> {
        let (model, temperature) = (self.model, f64::from_bits(temperature));
        let nodes = model.indices(targets.iter().map(|target| target.node));
        let tokens = model.indices(targets.iter().map(|target| target.token as usize)).view([-1, 1]);
        let hidden = self.hidden.index_select(0, &nodes);
        let mut log_probs = log_probs(model.logits(&hidden), temperature, &allowed);

        let chosen = Vec::<f32>::try_from(log_probs.gather(1, &tokens, false).view(-1))?;
        let slope = |(target, log_prob): (&Target, f32)| {
            self.objective.token(log_prob, target.sampled_log_prob, target.advantage)
        };
        let slopes = Tensor::from_slice(&targets.iter().zip(chosen).map(slope).collect::<Vec<_>>());
        let slopes = slopes.to(model.device).view([-1, 1]) / temperature;

        // A log-probability's derivative by the logits is one-hot − softmax. The slopes scale the small factors.
        let by_logits = log_probs.exp_().scatter_add_(1, &tokens, &-slopes.ones_like()).to_kind(model.kind);
        _ = self.upstream.index_add_(0, &nodes, &(by_logits.mm(model.head()) * -&slopes));
        let scaled_hidden = (hidden * -slopes).to_kind(model.kind);
        if model.kind == Kind::Float {
            _ = self.weight_gradient.addmm_(&by_logits.tr(), &scaled_hidden);
        } else {
            *self.weight_gradient += by_logits.tr().mm(&scaled_hidden);
        }
        Ok(())
    }
}
