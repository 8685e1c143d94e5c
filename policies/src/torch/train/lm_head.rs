//! The LM head and the loss, forward and backward, in chunks, so that memory doesn't follow tokens × vocabulary.

use std::collections::BTreeMap;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::micro_batch::{MicroBatch, Placed};
use crate::{
    objective::Objective,
    torch::{
        grammar::{Allowed, Grammars, masked},
        kernels::upload,
        model::{ActivationCache, Gradient, Transformer},
    },
};

/// A sample's place in its micro-batch, and a token's place in that sample's output.
type TokenIndex = (usize, usize);

/// Tokens with one temperature, which all have a grammar or all have none.
struct Chunk {
    places: Vec<TokenIndex>,
    temperature: f64,
    nodes: Tensor,
    hidden: Tensor,
    /// A column.
    tokens: Tensor,
    /// Over the whole vocabulary, in the type that the model computes in.
    probabilities: Tensor,
    chosen: Vec<f32>,
}

pub struct ChunkedLmHead<'a> {
    model: &'a Transformer,
    hidden: Tensor,
    batch: &'a MicroBatch<'a>,
    activation_cache: &'a ActivationCache,
    chunk_tokens: usize,
}

impl<'a> ChunkedLmHead<'a> {
    pub fn new(
        model: &'a Transformer,
        hidden: &Tensor,
        batch: &'a MicroBatch,
        activation_cache: &'a ActivationCache,
        max_logits: usize,
    ) -> Self {
        let chunk_tokens = (max_logits / model.config.vocab_size as usize).max(1);
        Self { model, hidden: hidden.shallow_clone(), batch, activation_cache, chunk_tokens }
    }

    /// The log-probability of each output token of each sample.
    pub fn log_probs(&self, grammars: &mut Grammars) -> Result<Vec<Vec<f32>>> {
        let mut all: Vec<Vec<f32>> = self.batch.samples.iter().map(|sample| vec![0.0; sample.nodes.len()]).collect();
        self.for_each_chunk(grammars, |Chunk { places, chosen, .. }| {
            places.into_iter().zip(chosen).for_each(|((sample, token), log_prob)| all[sample][token] = log_prob);
        })?;
        Ok(all)
    }

    /// Adds to the gradient of the head's weights, if they are trained, and returns that of the hidden states.
    pub fn backpropagate(
        &self,
        grammars: &mut Grammars,
        objective: &mut Objective,
        weight_gradient: Option<&Tensor>,
    ) -> Result<Tensor> {
        let model = self.model;
        let mut grad_output = Tensor::zeros(self.hidden.size(), (Kind::Float, model.device));
        let mut slope = |(sample, token): TokenIndex, log_prob: f32| {
            objective.token(self.batch.samples[sample].number, token, log_prob)
        };
        let forced = self.for_each_chunk(grammars, |chunk| {
            let Chunk { places, temperature, nodes, hidden, tokens, probabilities: mut grad_logits, chosen } = chunk;
            let slopes: Vec<f32> =
                places.into_iter().zip(&chosen).map(|(place, &chosen)| slope(place, chosen)).collect();
            let [slopes, chosen] = [slopes, chosen].map(|all| upload(&all, model.device).view([-1, 1]));
            let slopes = slopes / temperature;

            // A log-probability's derivative by the logits is one-hot − softmax. The slopes scale the small factors.
            // A probability near 1 has been rounded, so its distance from 1 is taken from its logarithm.
            _ = grad_logits.scatter_(1, &tokens, &chosen.expm1().to_kind(model.kind));
            _ = grad_output.index_add_(0, &nodes, &(grad_logits.mm(&model.lm_head.tensor) * -&slopes));
            let scaled_hidden = (hidden * -slopes).to_kind(model.kind);
            if let Some(sum) = weight_gradient {
                Gradient::Product(model.kernels, [&grad_logits, &scaled_hidden]).add_to(sum);
            }
        })?;
        forced.into_iter().for_each(|place| _ = slope(place, 0.0));
        Ok(grad_output.to_kind(model.kind))
    }

    /// Leaves out, and returns, the tokens that a grammar forced: their probability is 1 whatever the weights.
    fn for_each_chunk(&self, grammars: &mut Grammars, mut work: impl FnMut(Chunk)) -> Result<Vec<TokenIndex>> {
        let mut pending: BTreeMap<(u64, bool), (Vec<TokenIndex>, Vec<Allowed>)> = BTreeMap::new();
        let mut forced = Vec::new();
        for (sample, Placed { tokens, .. }) in self.batch.samples.iter().enumerate() {
            let (places, masks) = pending.entry((tokens.temperature.to_bits(), tokens.grammar.is_some())).or_default();
            let mut constraint = None;
            for token in 0..tokens.output.len() {
                let previous = (!tokens.begins_call(token)).then(|| tokens.output[token - 1]);
                if previous.is_none() {
                    constraint = grammars.start(tokens.grammar.as_ref())?;
                }
                let allowed = constraint.as_mut().map(|constraint| constraint.allowed_after(previous)).transpose()?;
                if allowed.as_ref().is_some_and(|allowed| allowed.num_set() == 1) {
                    forced.push((sample, token));
                    continue;
                }
                places.push((sample, token));
                masks.extend(allowed);
                if places.len() == self.chunk_tokens {
                    work(self.forward(std::mem::take(places), &std::mem::take(masks))?);
                }
            }
        }
        for (places, masks) in pending.into_values().filter(|(places, _)| !places.is_empty()) {
            work(self.forward(places, &masks)?);
        }
        Ok(forced)
    }

    fn forward(&self, places: Vec<TokenIndex>, masks: &[Allowed]) -> Result<Chunk> {
        let (model, samples) = (self.model, &self.batch.samples);
        let nodes = places.iter().map(|&(sample, token)| samples[sample].nodes[token]);
        let sampled = self.activation_cache.logits(nodes.clone().map(|node| self.batch.tree.hashes[node]));
        let nodes = model.indices(nodes);
        let tokens = places.iter().map(|&(sample, token)| samples[sample].tokens.output[token] as usize);
        let tokens = model.indices(tokens).view([-1, 1]);
        let hidden = self.hidden.index_select(0, &nodes);
        let temperature = samples[places[0].0].tokens.temperature;
        let logits = masked(sampled.unwrap_or_else(|| model.lm_head.linear(&hidden)), masks);
        let softmax = model.kernels.softmax(&logits, temperature, model.kind, false);
        let chosen = Vec::try_from(softmax.log_probs(&logits, temperature, &tokens).view(-1))?;
        Ok(Chunk { places, temperature, nodes, hidden, tokens, probabilities: softmax.probabilities, chosen })
    }
}
