//! A request as a prompt's tokens, and sampled tokens as a sample.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use rubrium_actors::{Draw, Failure, Request, Row, Sample, Sampling, Skip, Tokenizer, Tokens, split_thinking};
use serde_json::Value as Json;

use super::{Chat, Opening, Prompt};

#[derive(Default)]
pub struct Completion {
    /// With the end token, if it has one.
    pub tokens: Vec<u32>,
    pub log_probs: Vec<f32>,
    /// At each place, the likeliest tokens and the chosen one, last, with their log-probabilities at a temperature of 1.
    pub top: Vec<Vec<(u32, f64)>>,
    /// Summed over the distributions that its tokens' log-probabilities are taken from.
    pub entropy: f64,
    /// By an end token, and by a stop string.
    pub ended: bool,
    pub stopped: bool,
}

/// The temperature that log-probabilities are taken at. Greedy decoding has none, so it takes the model's own.
pub fn scoring_temperature(temperature: Option<f64>) -> f64 {
    temperature.filter(|&temperature| temperature > 0.0).unwrap_or(1.0)
}

impl Chat {
    /// `direct` is for an output that must begin at once, with no thinking before it.
    pub fn prompt_for(&self, request: &Request, sampling: &Sampling, direct: bool) -> Result<Prompt, Failure> {
        let messages = request.messages()?;
        let opening = if direct { Opening::Direct } else { Opening::Open(sampling.thinking) };
        let previous = request.conversation.as_ref().and_then(|conversation| conversation.previous.as_deref());
        let prompt = self.prompt_after(&messages, request.tools(), opening, previous)?;
        let limit = sampling.prompt_limit().min(self.context_length() - 1);
        if prompt.ids.len() > limit {
            let detail = format!("the prompt has {} tokens, and the limit is {limit}", prompt.ids.len());
            return Err(Failure::skip(Skip::PROMPT_TOO_LONG, detail));
        }
        Ok(prompt)
    }

    pub fn to_sample(&self, prompt: &Prompt, draw: &Draw, tools: &[Json], completion: Completion) -> Result<Sample> {
        let Completion { tokens: output, log_probs, ended, stopped, .. } = completion;
        let (format, truncated) = (self.tool_format(), !ended && !stopped);
        let markers = if tools.is_empty() { [""; 3] } else { format.markers() };
        let mut written = self.decode_keeping(&output[..output.len() - usize::from(ended)], &markers)?;
        let stop = draw.sampling.stop_strings().iter().filter_map(|stop| written.find(stop)).min();
        written.truncate(stop.filter(|_| stopped).unwrap_or(written.len()));
        let (thinking, text) = split_thinking(&written, prompt.opens_thinking);
        let (text, calls, malformed_call) = match (!tools.is_empty() && !truncated).then(|| format.read(text, tools)) {
            Some(Ok((text, calls))) => (text, calls, None),
            unread => (text.into(), Vec::new(), unread.and_then(Result::err).map(|error| format!("{error:#}"))),
        };
        let (temperature, grammar) = (scoring_temperature(draw.sampling.temperature), draw.grammar.clone());
        let ids = Tokens { prompt: prompt.ids.clone(), output, log_probs, temperature, grammar, later: Vec::new() };
        Ok(Sample {
            text,
            thinking: thinking.into(),
            length: ids.output.len(),
            prompt_tokens: prompt.ids.len(),
            truncated,
            ids: Some(Arc::new(ids)),
            calls,
            malformed_call,
            ..Sample::default()
        })
    }

    /// The tokens that scoring these samples reads, if the model can read them. As in sampling, a prompt counts once for
    /// all its outputs.
    pub fn count_scored(&self, samples: &[Arc<Tokens>]) -> Result<usize, Failure> {
        for Row { ids, .. } in samples.iter().flat_map(|sample| sample.rows()) {
            if let Some(id) = ids.iter().find(|&&id| i64::from(id) >= self.vocab_size) {
                return Err(anyhow!("the token {id} is outside its vocabulary").into());
            }
            let (length, limit) = (ids.len(), self.context_length());
            if length > limit {
                let detail = format!("a prompt and its output have {length} tokens, and the limit is {limit}");
                return Err(Failure::skip(Skip::PROMPT_TOO_LONG, detail));
            }
        }
        let prompts = samples.chunk_by(|a, b| a.prompt == b.prompt).map(|same| same[0].prompt.len());
        Ok(prompts.chain(samples.iter().map(|sample| sample.added())).sum())
    }
}
