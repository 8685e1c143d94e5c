//! One version of a model's weights, as the server's sampler has them.

use std::rc::Rc;

use anyhow::{Result, anyhow};
use rubrium_actors::{Failure, Request, Sampling, Skip, Usage};
use serde_json::{Value as Json, json};
use tokio::time::Instant;

use super::{
    client::Refused,
    session::{Counter, Session},
    wire::{SampleResponse, SampledSequence, unpack},
};
use crate::{http::SERVER_FAILED, text::Completion};

pub struct Sampler {
    session: Rc<Session>,
    pub id: String,
    calls: Counter,
}

/// What to sample after a prompt.
pub struct Params<'a> {
    pub n: usize,
    pub sampling: &'a Sampling,
    pub max_tokens: usize,
    pub seed: u64,
    pub end_tokens: &'a [u32],
}

impl Sampler {
    pub fn new(session: Rc<Session>, id: String) -> Self {
        Self { session, id, calls: Counter::default() }
    }

    pub async fn of_base_model(session: &Rc<Session>) -> Result<Self> {
        let Session { id, samplers, base_model, client, .. } = &**session;
        let body = json!({ "session_id": id, "sampling_session_seq_id": samplers.next(), "base_model": base_model });
        let id = client.post("create_sampling_session", &body).await?.text("sampling_session_id")?;
        Ok(Self::new(session.clone(), id))
    }

    pub async fn sample(
        &self,
        request: Option<&Request>,
        prompt: &[u32],
        Params { n, sampling, max_tokens, seed, end_tokens }: Params<'_>,
    ) -> Result<Vec<Completion>, Failure> {
        let params = json!({
            "max_tokens": max_tokens, "stop": end_tokens,
            // The server adds each sample's number to it, and takes 31 bits.
            "seed": seed % (1 << 30),
            "temperature": sampling.temperature.unwrap_or(1.0), "top_p": sampling.top_p.unwrap_or(1.0),
            "top_k": sampling.top_k.filter(|&k| k > 0).map_or(-1, |k| k as i64),
        });
        let sequences = self.ask(request, prompt, n, params, false).await?.sequences;
        let complete = |SampledSequence { is_cut_off, tokens, logprobs }| {
            let (tokens, log_probs) = (unpack(&tokens, u32::from_le_bytes), unpack(&logprobs, f32::from_le_bytes));
            if tokens.is_empty() || tokens.len() != log_probs.len() {
                let detail = format!("a sample has {} tokens and {} log-probabilities", tokens.len(), log_probs.len());
                return Err(Failure::skip(SERVER_FAILED, detail));
            }
            let ended = tokens.last().is_some_and(|last| end_tokens.contains(last));
            let log_probs = finite(log_probs)?;
            Ok(Completion { tokens, log_probs, ended, stopped: !ended && !is_cut_off, ..Completion::default() })
        };
        sequences.into_iter().map(complete).collect()
    }

    /// The log-probability of each id but the first, at a temperature of 1.
    pub async fn score(&self, request: Option<&Request>, ids: &[u32]) -> Result<Vec<f32>, Failure> {
        let scored = self.ask(request, ids, 1, json!({ "max_tokens": 1, "seed": 0 }), true).await?;
        // Only some servers have an entry for the first.
        let mut log_probs = unpack(&scored.prompt_logprobs, f32::from_le_bytes);
        match (log_probs.len() + 1).checked_sub(ids.len()) {
            Some(extra @ (0 | 1)) => Ok(finite(log_probs.split_off(extra))?),
            _ => Err(anyhow!("the server gave {} log-probabilities for {} tokens", log_probs.len(), ids.len()).into()),
        }
    }

    async fn ask(
        &self,
        request: Option<&Request>,
        prompt: &[u32],
        n: usize,
        params: Json,
        scores_prompt: bool,
    ) -> Result<SampleResponse, Failure> {
        let Session { client, slots, price, .. } = &*self.session;
        let spend = |usage| request.iter().for_each(|request| request.spend(usage));
        let _slot = slots.acquire().await?;
        if request.is_some_and(|request| request.episode.budget.is_spent()) {
            return Err(Failure::skip(Skip::OVER_BUDGET, "run.max_cost is spent"));
        }
        spend(Usage { began: Some(Instant::now()), ..Usage::default() });
        let body = json!({
            "sampling_session_id": self.id, "seq_id": self.calls.next(), "num_samples": n,
            "prompt": { "chunks": [{ "type": "encoded_text", "tokens": prompt }] },
            "sampling_params": params, "prompt_logprobs": scores_prompt,
        });
        let reply = client.call("asample", &body).await;
        spend(Usage { retries: client.retried.take(), ..Usage::default() });
        let response: SampleResponse = match reply {
            Err(error) if matches!(Refused::status_of(&error), Some(400 | 410 | 429 | 500..)) => {
                return Err(Failure::skip(SERVER_FAILED, format!("{error:#}")));
            }
            reply => reply?.decode()?,
        };
        let output = response.sequences.iter().map(|sequence| sequence.tokens.len() / size_of::<u32>()).sum();
        let cost = (prompt.len() as f64 * price.input + output as f64 * price.output) / 1e6;
        spend(Usage { cost, ..Usage::tokens(prompt.len(), output) });
        match response.sequences.len() {
            given if given == n => Ok(response),
            given => Err(anyhow!("the server gave {given} samples where {n} were asked for").into()),
        }
    }
}

pub fn finite(log_probs: Vec<f32>) -> Result<Vec<f32>> {
    anyhow::ensure!(log_probs.iter().all(|log_prob| log_prob.is_finite()), "the model's logits are not finite");
    Ok(log_probs)
}
