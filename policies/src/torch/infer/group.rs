//! The sequences of one job as they decode.

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Kind, Tensor};

use super::{Completion, Generate, GroupCache, Ticket};
use crate::torch::grammar::{Constraint, Grammars, log_probs};

struct Sequence {
    completion: Completion,
    random: ChaCha8Rng,
    constraint: Option<Constraint>,
    is_live: bool,
}

pub struct Group {
    pub ticket: Ticket,
    pub job: Generate,
    /// Has a row for each live sequence, in order.
    pub cache: GroupCache,
    sequences: Vec<Sequence>,
}

impl Group {
    pub fn new(ticket: Ticket, job: Generate, cache: GroupCache, grammars: &mut Grammars) -> Result<Self> {
        let sequence = |sample: usize| {
            let mut random = ChaCha8Rng::seed_from_u64(job.seed);
            random.set_stream(sample as u64);
            Ok(Sequence {
                completion: Completion::default(),
                random,
                constraint: grammars.start(job.grammar.as_ref())?,
                is_live: true,
            })
        };
        Ok(Self { sequences: job.samples.clone().map(sequence).collect::<Result<_>>()?, ticket, job, cache })
    }

    pub fn live(&self) -> usize {
        self.live_outputs().count()
    }

    /// Each live sequence's newest token, and its position.
    pub fn last_tokens(&self) -> impl Iterator<Item = (i64, i64)> {
        self.live_outputs()
            .map(|tokens| (tokens[tokens.len() - 1].into(), (self.job.prompt.len() + tokens.len() - 1) as i64))
    }

    fn live_outputs(&self) -> impl Iterator<Item = &[u32]> {
        self.sequences.iter().filter(|sequence| sequence.is_live).map(|sequence| &*sequence.completion.tokens)
    }

    /// Draws a token for each live sequence from its row of `logits`.
    pub fn extend(&mut self, logits: Tensor, end_tokens: &[u32]) -> Result<()> {
        let mut live: Vec<&mut Sequence> = self.sequences.iter_mut().filter(|sequence| sequence.is_live).collect();
        let allowed = live.iter_mut().filter_map(|sequence| {
            Some(sequence.constraint.as_mut()?.allowed_after(sequence.completion.tokens.last().copied()))
        });
        let allowed: Vec<_> = allowed.collect::<Result<_>>()?;
        let log_probs = log_probs(logits, self.job.choice.scale(), &allowed);
        let uniform: Vec<f32> = live.iter_mut().map(|sequence| sequence.random.random()).collect();
        let tokens = self.job.choice.choose(&log_probs, &uniform);
        let chosen_log_probs = Vec::<f32>::try_from(log_probs.gather(1, &tokens, false).view(-1))?;
        let entropies = entropies(log_probs, !allowed.is_empty())?;

        let mut kept = Vec::new();
        for (row, (token, log_prob)) in
            Vec::<i64>::try_from(tokens.view(-1))?.into_iter().zip(chosen_log_probs).enumerate()
        {
            ensure!(log_prob.is_finite(), "the model's logits are not finite");
            let Sequence { completion, is_live, .. } = &mut *live[row];
            completion.tokens.push(token as u32);
            completion.log_probs.push(log_prob);
            completion.entropy += f64::from(entropies[row]);
            completion.ended = self.job.stops && end_tokens.contains(&(token as u32));
            *is_live = !completion.ended && completion.tokens.len() < self.job.max_tokens;
            kept.extend(is_live.then_some(row as i64));
        }
        if (1..live.len()).contains(&kept.len()) {
            self.cache.keep(&kept);
        }
        Ok(())
    }

    pub fn into_completions(self) -> Vec<Completion> {
        self.sequences.into_iter().map(|sequence| sequence.completion).collect()
    }
}

/// Of each row.
fn entropies(mut log_probs: Tensor, is_masked: bool) -> Result<Vec<f32>> {
    if is_masked {
        // 0 × ∞ is not a number, and `exp` is slow where its result is subnormal.
        _ = log_probs.clamp_min_(-80.0);
    }
    let mut terms = log_probs.exp();
    terms *= log_probs;
    Ok(Vec::try_from(-terms.sum_dim_intlist(1, false, Kind::Float))?)
}
