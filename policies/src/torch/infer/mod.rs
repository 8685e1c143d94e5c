//! Continuous batching: each pass either prefills the waiting jobs that fit, or decodes a token for every sequence.

mod choice;
mod group;
mod group_cache;
mod prefix_cache;

use std::{collections::VecDeque, ops::Range, sync::Arc};

use anyhow::Result;
use rubrium_actors::Tokens;
use tch::{Device, Kind, Tensor};

pub use self::{choice::Choice, prefix_cache::PrefixCache};
use self::{group::Group, group_cache::GroupCache};
use super::{
    chat::Chat,
    grammar::Grammars,
    model::{Config, Transformer, linear},
    train,
};

/// Bounds the logits of one pass.
pub const MOST_SEQUENCES: usize = 256;

pub type Ticket = u64;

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
    pub choice: Choice,
    /// Whether an end token ends an output.
    pub stops: bool,
    pub grammar: Option<Arc<str>>,
}

impl Generate {
    /// The most tokens that it will have in the cache.
    fn reservation(&self) -> usize {
        self.prompt.len() + self.samples.len() * self.max_tokens
    }
}

#[derive(Default)]
pub struct Completion {
    /// With the end token, if it has one.
    pub tokens: Vec<u32>,
    pub log_probs: Vec<f32>,
    /// Summed over the distributions that its tokens' log-probabilities are taken from.
    pub entropy: f64,
    pub ended: bool,
}

pub enum Done {
    Completions(Vec<Completion>),
    YesLogOdds(f32),
    LogProbs(Vec<Vec<f32>>),
}

impl Done {
    pub fn into_completions(self) -> Vec<Completion> {
        match self {
            Self::Completions(completions) => completions,
            Self::YesLogOdds(_) | Self::LogProbs(_) => Vec::new(),
        }
    }
}

/// What 4 GiB holds (16 on a GPU), but at least one long sequence.
pub fn default_cache_tokens(config: &Config, device: Device, kind: Kind) -> usize {
    let values = 2 * config.layers * config.kv_heads * config.head_width;
    let bytes_per_token = values as usize * GroupCache::kind(device, kind).elt_size_in_bytes();
    let bytes: usize = if device.is_cuda() { 16 << 30 } else { 4 << 30 };
    (bytes / bytes_per_token.max(1)).max(config.context_length.min(32_768))
}

pub struct Inference {
    chat: Arc<Chat>,
    cache_tokens: usize,
    pass_tokens: usize,
    pub prefixes: PrefixCache,
    undecided: Vec<(Ticket, Arc<[u32]>)>,
    unscored: VecDeque<(Ticket, Vec<Arc<Tokens>>)>,
    waiting: VecDeque<(Ticket, Generate)>,
    running: Vec<Group>,
}

impl Inference {
    pub fn new(chat: Arc<Chat>, cache_tokens: usize, pass_tokens: usize) -> Self {
        let (prefixes, undecided, unscored, waiting, running) = Default::default();
        Self { chat, cache_tokens, pass_tokens, prefixes, undecided, unscored, waiting, running }
    }

    pub fn submit(&mut self, ticket: Ticket, job: Job) {
        match job {
            Job::Generate(job) => self.waiting.push_back((ticket, job)),
            Job::Decide(prompt) => self.undecided.push((ticket, prompt)),
            Job::Score(samples) => self.unscored.push_back((ticket, samples)),
        }
    }

    pub fn unstarted(&self) -> impl Iterator<Item = Ticket> {
        let undecided = self.undecided.iter().map(|job| job.0);
        undecided.chain(self.unscored.iter().map(|job| job.0)).chain(self.waiting.iter().map(|job| job.0))
    }

    pub fn forget(&mut self) {
        self.prefixes = PrefixCache::default();
    }

    pub fn advance(&mut self, model: &Transformer, grammars: &mut Grammars) -> Result<Vec<(Ticket, Done)>> {
        let mut done = Vec::new();
        if !self.undecided.is_empty() {
            done = self.decide(model)?;
        } else if let Some((ticket, samples)) = self.unscored.pop_front() {
            done.push((ticket, Done::LogProbs(train::log_probs(model, grammars, &samples, self.pass_tokens)?)));
        } else if !self.admit(model, grammars)? && !self.running.is_empty() {
            self.decode(model)?;
        }
        let finished = self.running.extract_if(.., |group| group.live() == 0);
        done.extend(finished.map(|group| (group.ticket, Done::Completions(group.into_completions()))));
        if self.prefixes.len() > self.unreserved() {
            self.forget();
        }
        Ok(done)
    }

    /// The cache that running jobs have not reserved, which finished prefixes may use.
    fn unreserved(&self) -> usize {
        self.cache_tokens - self.running.iter().map(|group| group.job.reservation()).sum::<usize>()
    }

    fn decide(&mut self, model: &Transformer) -> Result<Vec<(Ticket, Done)>> {
        // Prompts that share a prefix become neighbours, and so come before that prefix can be dropped.
        self.undecided.sort_by(|(_, a), (_, b)| a.cmp(b));
        let prompts = self.undecided.iter().map(|(_, prompt)| &**prompt);
        let (paths, hidden) = self.prefixes.prefill(model, prompts, self.pass_tokens, self.unreserved());
        // Only the head's rows for yes and no are needed, so they can be had in single precision.
        let [yes, no] = self.chat.verdict_tokens()?.map(|tokens| {
            let rows = model.head().index_select(0, &Tensor::from_slice(&tokens).to(model.device));
            linear(&hidden.to_kind(Kind::Float), &rows.to_kind(Kind::Float)).logsumexp(1, false)
        });
        let decided = self.undecided.drain(..paths.len()).zip(Vec::<f32>::try_from(yes - no)?);
        Ok(decided.map(|((ticket, _), odds)| (ticket, Done::YesLogOdds(odds))).collect())
    }

    /// Starts waiting jobs, in order, while the cache has room for their longest outcome. Returns whether any began.
    fn admit(&mut self, model: &Transformer, grammars: &mut Grammars) -> Result<bool> {
        let live: usize = self.running.iter().map(Group::live).sum();
        let fitting = self.waiting.iter().scan((self.unreserved(), MOST_SEQUENCES - live), |room, (_, job)| {
            *room = (room.0.checked_sub(job.reservation())?, room.1.checked_sub(job.samples.len())?);
            Some(&*job.prompt)
        });
        let prompts: Vec<&[u32]> = fitting.collect();
        if prompts.is_empty() {
            return Ok(false);
        }
        let (paths, hidden) = self.prefixes.prefill(model, prompts, self.pass_tokens, self.unreserved());
        let logits = model.logits(&hidden);
        for (row, ((ticket, job), path)) in self.waiting.drain(..paths.len()).zip(&paths).enumerate() {
            let logits = logits.get(row as i64).repeat([job.samples.len() as i64, 1]);
            let cache = GroupCache::new(model, self.prefixes.read(model, path), job.samples.len(), job.max_tokens);
            let mut group = Group::new(ticket, job, cache, grammars)?;
            group.extend(logits, &self.chat.end_tokens)?;
            self.running.push(group);
        }
        Ok(true)
    }

    fn decode(&mut self, model: &Transformer) -> Result<()> {
        let (tokens, positions): (Vec<i64>, Vec<i64>) = self.running.iter().flat_map(Group::last_tokens).unzip();
        let sizes: Vec<i64> = self.running.iter().map(|group| group.live() as i64).collect();
        let mut caches: Vec<&mut GroupCache> = self.running.iter_mut().map(|group| &mut group.cache).collect();
        caches.iter_mut().for_each(|cache| cache.lengthen());
        let hidden = model.forward(&model.embed(&tokens), &positions, |layer, queries, keys, values| {
            group_cache::attend(&caches, layer, queries, keys, values)
        });
        let logits = model.logits(&hidden).split_with_sizes(sizes, 0);
        self.running.iter_mut().zip(logits).try_for_each(|(group, logits)| group.extend(logits, &self.chat.end_tokens))
    }
}
