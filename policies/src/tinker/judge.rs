//! Verdicts from a sampler, which has no grammar to hold it to a form.

use std::num::NonZeroUsize;

use anyhow::{Result, anyhow};
use futures::future::join_all;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{Failure, Form, Levels, Request, Sampling, Skip, Tokenizer, Verdict};

use super::sampler::{Params, Sampler};
use crate::text::Chat;

/// After an unreadable reply, a greedy judge would only give the same again.
const RETRY_TEMPERATURES: [f64; 2] = [0.7; 2];

pub struct Judge<'a> {
    pub chat: &'a Chat,
    pub sampler: &'a Sampler,
    pub request: &'a Request,
    pub sampling: &'a Sampling,
}

impl Judge<'_> {
    pub async fn decide(&self, form: &Form) -> Result<Verdict, Failure> {
        let prompt = self.chat.prompt_for(self.request, self.sampling, true)?.ids;
        if form.is_bare() { self.weigh(&prompt, &form.levels).await } else { self.write(&prompt, form).await }
    }

    /// Scores each level's name as the reply, so that there is nothing to misread.
    async fn weigh(&self, prompt: &[u32], levels: &Levels) -> Result<Verdict, Failure> {
        let replies = levels.names().iter().map(|name| self.chat.encode_plain(name));
        let mut replies = replies.collect::<Result<Vec<_>>>()?;
        // Otherwise 1 would have all the probability of 10 too.
        if replies.iter().any(|short| replies.iter().any(|long| long != short && long.starts_with(short))) {
            let end = self.chat.end_of_turn()?;
            replies.iter_mut().for_each(|reply| reply.push(end));
        }
        let score = async |reply: &Vec<u32>| {
            let scored = self.sampler.score(Some(self.request), &[prompt, reply].concat()).await?;
            Ok::<_, Failure>(f64::from(scored[prompt.len() - 1..].iter().sum::<f32>()))
        };
        let scores = join_all(replies.iter().map(score)).await.into_iter().collect::<Result<Vec<_>, _>>()?;

        // The Gumbel-max trick, which at a temperature of 0 gives the likeliest.
        let (mut random, temperature) = (ChaCha8Rng::seed_from_u64(self.request.seed()), self.temperature());
        let noisy = scores.iter().map(|score| score - temperature * (-random.random_range(1e-300..1f64).ln()).ln());
        let chosen = noisy.enumerate().min_by(|(_, a), (_, b)| b.total_cmp(a)).map_or(0, |(level, _)| level);
        let best = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights = || scores.iter().map(|score| (score - best).exp());
        let expected: f64 = weights().enumerate().map(|(level, weight)| weight * levels.value(level)).sum();
        Ok(Verdict {
            values: vec![levels.value(chosen)],
            p: vec![expected / weights().sum::<f64>()],
            reason: "".into(),
        })
    }

    async fn write(&self, prompt: &[u32], form: &Form) -> Result<Verdict, Failure> {
        let reasons = if form.reasoning { self.sampling.max_tokens.map_or(1024, NonZeroUsize::get) } else { 0 };
        let max_tokens = (reasons + 32 * (2 + form.items.unwrap_or(1))).min(self.chat.context_length() - prompt.len());
        let (shown, mut problem) = (self.chat.decode(prompt)?, anyhow!("it was cut off"));
        let warmed = RETRY_TEMPERATURES.map(|warm| if self.temperature() > 0.0 { self.temperature() } else { warm });
        for (temperature, attempt) in [self.temperature()].into_iter().chain(warmed).zip(0..) {
            let (sampling, seed) = (Sampling { temperature: Some(temperature), ..*self.sampling }, self.request.seed());
            let end_tokens = &self.chat.end_tokens;
            let params = Params { n: 1, sampling: &sampling, max_tokens, seed: seed.wrapping_add(attempt), end_tokens };
            let reply = self.sampler.sample(Some(self.request), prompt, params).await?.remove(0);
            if reply.ended || reply.stopped {
                match form.read(&self.chat.decode(&reply.tokens)?, &shown) {
                    Ok(verdict) => return Ok(verdict),
                    Err(error) => problem = error,
                }
            }
        }
        Err(Failure::skip(Skip::UNREADABLE_VERDICT, format!("the verdict is unreadable: {problem}")))
    }

    fn temperature(&self) -> f64 {
        self.sampling.temperature.unwrap_or(0.0)
    }
}
