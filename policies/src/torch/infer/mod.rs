//! Continuous batching: each pass either prefills the waiting jobs that fit, or decodes a token for every sequence.
//! When the cache is full, the youngest sequences are preempted, and what only they held is later computed again.

mod cache;
mod choice;
mod pages;
mod prefix_cache;
mod replay;
mod runner;
mod sequence;

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    rc::Rc,
    sync::Arc,
};

use anyhow::Result;
use rubrium_actors::Tokens;
use tch::{Device, Kind, Tensor};

pub use self::choice::Choice;
use self::{
    pages::Pages,
    prefix_cache::PrefixCache,
    runner::Runner,
    sequence::{Running, Sequence},
};
use super::{chat::Chat, grammar::Grammars, memory::Limits, model::Transformer, trail::Trail, train};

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
    /// Those that end an output.
    pub end_tokens: Vec<u32>,
    pub grammar: Option<Arc<str>>,
    /// Whether the outputs may be trained on.
    pub is_for_training: bool,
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

pub struct Inference {
    chat: Arc<Chat>,
    limits: Limits,
    pages: Pages,
    runner: Runner,
    pub prefixes: PrefixCache,
    pub trail: Trail,
    /// Whether the trail is from before the last `forget`, and so is only for an update that follows at once.
    is_trail_old: bool,
    /// How many times a sequence has given up its place.
    pub preemptions: usize,
    undecided: Vec<(Ticket, Arc<[u32]>)>,
    unscored: VecDeque<(Ticket, Vec<Arc<Tokens>>)>,
    /// Each entry's sequences go on from the same tokens.
    waiting: VecDeque<Vec<Sequence>>,
    /// The oldest first.
    running: Vec<Running>,
    /// The outputs so far of each job that has begun.
    finished: HashMap<Ticket, Vec<Sequence>>,
}

impl Inference {
    pub fn new(chat: Arc<Chat>, device: Device, limits: Limits) -> Self {
        // A GPU's attention takes each page as a sequence of its own, and wants them long.
        let pages = Pages::new(limits.cache_tokens, if device.is_cuda() { 256 } else { 16 });
        let (runner, prefixes, undecided, unscored, waiting, running, finished) = Default::default();
        let (trail, is_trail_old, preemptions) = (Trail::new(limits.trail_tokens, limits.trail_has_logits), false, 0);
        Self {
            chat,
            limits,
            pages,
            runner,
            prefixes,
            trail,
            is_trail_old,
            preemptions,
            undecided,
            unscored,
            waiting,
            running,
            finished,
        }
    }

    pub fn submit(&mut self, ticket: Ticket, job: Job) {
        if std::mem::take(&mut self.is_trail_old) {
            self.trail.clear();
        }
        match job {
            Job::Generate(job) => {
                let job = Rc::new(job);
                self.waiting.push_back((0..job.samples.len()).map(|n| Sequence::new(ticket, job.clone(), n)).collect());
            }
            Job::Decide(prompt) => self.undecided.push((ticket, prompt)),
            Job::Score(samples) => self.unscored.push_back((ticket, samples)),
        }
    }

    pub fn unstarted(&self) -> impl Iterator<Item = Ticket> {
        let waiting = self.waiting.iter().map(|together| together[0].ticket);
        let others = self.undecided.iter().map(|job| job.0).chain(self.unscored.iter().map(|job| job.0));
        others.chain(waiting.filter(|ticket| !self.finished.contains_key(ticket)))
    }

    /// Also frees the cache's memory, unless sequences are running.
    pub fn forget(&mut self) {
        (self.prefixes, self.is_trail_old) = (PrefixCache::default(), true);
        if self.pages.reset() {
            self.runner = Runner::default();
        }
    }

    pub fn advance(&mut self, model: &Transformer, grammars: &mut Grammars) -> Result<Vec<(Ticket, Done)>> {
        if let Some(decided) = self.decide(model)? {
            return Ok(decided);
        }
        if let Some((ticket, samples)) = self.unscored.pop_front() {
            return Ok(vec![(ticket, Done::LogProbs(train::log_probs(model, grammars, &samples, self.limits)?))]);
        }
        // Verdicts that found no room get it before new sequences do.
        if !(self.undecided.is_empty() && self.admit(model, grammars)?) {
            self.decode(model, grammars)?;
        }
        let mut done = Vec::new();
        for Running { sequence, .. } in self.running.extract_if(.., |running| running.sequence.is_over()) {
            let (ticket, wanted) = (sequence.ticket, sequence.job.samples.len());
            let finished = self.finished.entry(ticket).or_default();
            finished.push(sequence);
            if finished.len() == wanted {
                finished.sort_by_key(|sequence| sequence.index);
                let completions =
                    self.finished.remove(&ticket).into_iter().flatten().map(|sequence| sequence.completion);
                done.push((ticket, Done::Completions(completions.collect())));
            }
        }
        Ok(done)
    }

    fn decide(&mut self, model: &Transformer) -> Result<Option<Vec<(Ticket, Done)>>> {
        // Prompts that share a prefix become neighbours, and so come before that prefix can be dropped.
        self.undecided.sort_by(|(_, a), (_, b)| a.cmp(b));
        let prompts = self.undecided.iter().map(|(_, prompt)| (prompt, 0));
        let Some((pass, taken)) = self.prefixes.plan(prompts, self.limits.pass_tokens, &mut self.pages) else {
            return Ok(None);
        };
        let last = self.runner.run(model, pass, &self.pages, None);
        let hidden = model.norm.forward(&last.index_select(0, &model.indices(taken.iter().map(|prompt| prompt.row))));
        // Only the head's rows for yes and no are needed, so they can be had in single precision.
        let [yes, no] = self.chat.verdict_tokens()?.map(|tokens| {
            let rows = model.head.tensor.index_select(0, &Tensor::from_slice(&tokens).to(model.device));
            hidden.to_kind(Kind::Float).mm(&rows.to_kind(Kind::Float).tr()).logsumexp(1, false)
        });
        let decided = self.undecided.drain(..taken.len()).zip(Vec::<f32>::try_from(yes - no)?);
        Ok(Some(decided.map(|((ticket, _), odds)| (ticket, Done::YesLogOdds(odds))).collect()))
    }

    /// Starts waiting sequences, in order, while each that runs could still have one more page. Returns whether any began.
    fn admit(&mut self, model: &Transformer, grammars: &mut Grammars) -> Result<bool> {
        let counts = self.waiting.iter().scan(self.running.len(), |count, together| {
            // With nothing else running, the first must begin however little room it leaves.
            let spared = if *count == 0 { 0 } else { *count + together.len() };
            *count += together.len();
            (*count <= MOST_SEQUENCES).then_some(spared)
        });
        let prompts = self.waiting.iter().zip(counts).map(|(together, spared)| (together[0].prompt(), spared));
        let Some((pass, taken)) = self.prefixes.plan(prompts, self.limits.pass_tokens, &mut self.pages) else {
            return Ok(false);
        };
        let (first, mut rows) = (self.running.len(), Vec::new());
        for (row, (together, prompt)) in self.waiting.drain(..taken.len()).zip(&taken).enumerate() {
            let context = self.prefixes.context(prompt);
            self.finished.entry(together[0].ticket).or_default();
            rows.extend(together.iter().map(|_| row));
            self.running
                .extend(together.into_iter().map(|sequence| Running::new(sequence, context.clone(), prompt.digest)));
        }
        let begun = &mut self.running[first..];
        let last = self.runner.run(model, pass, &self.pages, is_for_training(begun).then_some(&mut self.trail));
        let logits = model.logits(&last.index_select(0, &model.indices(taken.iter().map(|prompt| prompt.row))));
        self.trail.keep_logits(taken.iter().map(|prompt| prompt.digest), &logits);
        Running::extend(begun, model, &logits.index_select(0, &model.indices(rows)), grammars)?;
        Ok(true)
    }

    fn decode(&mut self, model: &Transformer, grammars: &mut Grammars) -> Result<()> {
        while self.running.iter().filter(|running| running.needs_page()).count() > self.pages.free() {
            if !self.prefixes.evict() {
                self.waiting.push_front(self.running.pop().map(|youngest| youngest.sequence).into_iter().collect());
                self.preemptions += 1;
            }
        }
        if self.running.is_empty() {
            return Ok(());
        }
        let pass = Running::plan(&mut self.running, &mut self.pages);
        let logits =
            self.runner.decode(model, pass, &self.pages, is_for_training(&self.running).then_some(&mut self.trail))?;
        self.trail.keep_logits(self.running.iter().map(|running| running.digest), &logits);
        Running::extend(&mut self.running, model, &logits, grammars)
    }
}

fn is_for_training(running: &[Running]) -> bool {
    running.iter().any(|running| running.sequence.job.is_for_training)
}
