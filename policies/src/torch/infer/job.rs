//! What the scheduler is asked for, and what it returns.

use std::{ops::Range, sync::Arc};

use rubrium_actors::Tokens;

use super::sampler::SamplingParams;
use crate::text::Completion;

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
