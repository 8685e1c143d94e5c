//! Load balancing for data parallel training: moves an update's groups between ranks, so that each has about as many
//! tokens. The loss is a sum over samples, with the denominators of all the ranks, so it is the same wherever they are.

use std::sync::Arc;

use anyhow::Result;
use rubrium_actors::{Kl, LaterPrompt, Peers, Tokens, Update};
use serde::{Deserialize, Serialize};

use crate::{
    objective::Objective,
    torch::distributed::{ProcessGroup, balance},
};

/// A sample on its way. Numbers that may not be finite go as their bits, since JSON has no others.
#[derive(Serialize, Deserialize)]
struct WireSample {
    prompt: Arc<[u32]>,
    output: Vec<u32>,
    temperature: f64,
    grammar: Option<Arc<str>>,
    later: Vec<LaterPrompt>,
    advantage: u64,
    /// The sampler's, and those of the KL term's model.
    log_probs: [Vec<u32>; 2],
}

impl WireSample {
    fn new((tokens, advantage): &(Arc<Tokens>, f64), reference: &[f32]) -> Self {
        let Tokens { prompt, output, log_probs, temperature, grammar, later } = Tokens::clone(tokens);
        let log_probs = [&log_probs[..], reference].map(|all| all.iter().copied().map(f32::to_bits).collect());
        Self { prompt, output, temperature, grammar, later, advantage: advantage.to_bits(), log_probs }
    }

    fn open(self) -> ((Arc<Tokens>, f64), Vec<f32>) {
        let Self { prompt, output, temperature, grammar, later, advantage, log_probs } = self;
        let [log_probs, reference] = log_probs.map(|all| all.into_iter().map(f32::from_bits).collect());
        (
            (Arc::new(Tokens { prompt, output, log_probs, temperature, grammar, later }), f64::from_bits(advantage)),
            reference,
        )
    }
}

/// This rank's new share of the update.
pub fn rebalance(ranks: &ProcessGroup, update: &Update) -> Result<Update> {
    let mut references = update.kl.iter().flat_map(|kl| &kl.reference);
    let mut messages: Vec<Vec<Vec<WireSample>>> = (0..ranks.world_size).map(|_| Vec::new()).collect();
    for (group, rank) in update.groups.iter().zip(destinations(ranks, update)?) {
        let send = |sample| WireSample::new(sample, references.next().map_or(&[], Vec::as_slice));
        messages[rank].push(group.iter().map(send).collect());
    }
    let messages = messages.iter().map(serde_json::to_vec).collect::<Result<Vec<_>, _>>()?;
    let (mut groups, mut reference) = (Vec::new(), Vec::new());
    for message in ranks.all_to_all_bytes(&messages)? {
        for group in serde_json::from_slice::<Vec<Vec<WireSample>>>(&message)? {
            let (samples, references): (_, Vec<_>) = group.into_iter().map(WireSample::open).unzip();
            groups.push(samples);
            reference.extend(references);
        }
    }
    Ok(Update { groups, kl: update.kl.as_ref().map(|kl| Kl { reference, ..*kl }), ..*update })
}

/// The rank for each of this one's groups.
fn destinations(ranks: &ProcessGroup, update: &Update) -> Result<Vec<usize>> {
    let own: Vec<usize> = Objective::new(update, false).trained().iter().map(|group| tokens(group)).collect();
    let all = ranks.all_gather_object(&serde_json::to_vec(&own)?)?;
    let all = all.iter().map(|sizes| serde_json::from_slice(sizes)).collect::<Result<Vec<Vec<usize>>, _>>()?;
    let first: usize = all[..ranks.rank].iter().map(Vec::len).sum();
    Ok(balance(&all.concat(), ranks.world_size)[first..][..own.len()].into())
}

/// A prompt counts once for all its outputs.
fn tokens(group: &[(usize, &Tokens)]) -> usize {
    let prompts = group.chunk_by(|(_, a), (_, b)| a.prompt == b.prompt).map(|same| same[0].1.prompt.len());
    prompts.chain(group.iter().map(|(_, tokens)| tokens.added())).sum()
}
