//! What the scheduler is asked for, and what it returns.

use std::{ops::Range, sync::Arc};

use rubrium_actors::Tokens;

use super::sampler::SamplingParams;

pub type JobId = u64;

pub enum Job {
    Generate(Generate),
    /// Weighs yes against no after this prompt.
    Decide(Arc<[u32]>),
    /// Finds the log-probabilities of these outputs.
    Score(Vec<Arc<Tokens>>),
}

#[derive(Clone)]
pub struct Generate {
    pub prompt: Arc<[u32]>,
    /// Which of the request's samples to draw. Each has its own random stream.
    pub samples: Range<usize>,
    pub seed: u64,
    pub max_tokens: usize,
    pub params: SamplingParams,
    /// Those that end an output.
    pub end_tokens: Vec<u32>,
    /// Texts that do.
    pub stop: &'static [String],
    pub grammar: Option<Arc<str>>,
    /// Whether a later prompt is likely to go on from an output, as in a conversation.
    pub is_turn: bool,
    /// Whether the outputs may be trained on.
    pub is_for_training: bool,
    /// How many of the likeliest tokens to note at each place.
    pub top_logprobs: usize,
}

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

pub enum JobOutput {
    Completions(Vec<Completion>),
    YesLogOdds(f32),
    LogProbs(Vec<Vec<f32>>),
}

impl JobOutput {
    pub fn into_completions(self) -> Vec<Completion> {
        match self {
            Self::Completions(completions) => completions,
            Self::YesLogOdds(_) | Self::LogProbs(_) => Vec::new(),
        }
    }
}
