//! Continuous batching: each step either prefills the waiting jobs that fit, or decodes a token for every sequence.
//! When the KV cache is full, the youngest sequences are preempted, and what only they held is later recomputed.

use std::{
    collections::{HashMap, VecDeque},
    rc::Rc,
    sync::Arc,
};

use anyhow::Result;
use indexmap::IndexSet;
use rubrium_actors::Tokens;
use tch::{Device, Kind, Tensor};

use super::{
    forward_batch::Wanted,
    job::{Job, JobId, JobOutput},
    model_runner::ModelRunner,
    pages::PageAllocator,
    prefix_cache::PrefixCache,
    sequence::{Running, Sequence},
};
use crate::text::Chat;
use crate::torch::{
    grammar::Grammars,
    model::{ActivationCache, Limits, Transformer},
    train,
};

/// Bounds the logits of one pass.
pub const MAX_SEQUENCES: usize = 256;

/// Marks the first token of a prompt whose upper layers' keys are approximate, so that no exact prompt shares them.
const SHALLOW: u32 = 1 << 31;

pub struct Scheduler {
    chat: Arc<Chat>,
    limits: Limits,
    pages: PageAllocator,
    runner: ModelRunner,
    pub prefixes: PrefixCache,
    pub activation_cache: ActivationCache,
    /// Whether they are from before the last `reset_prefix_cache`, and so are only for an update that follows at once.
    are_activations_old: bool,
    /// How many times a sequence has given up its place.
    pub preemptions: usize,
    /// The share of the layers that a verdict's prompt goes through, but for its first and last tokens.
    pub verdict_depth: f64,
    undecided: Vec<(JobId, Arc<[u32]>)>,
    unscored: VecDeque<(JobId, Vec<Arc<Tokens>>)>,
    /// Each entry's sequences go on from the same tokens.
    waiting: VecDeque<Vec<Sequence>>,
    /// The oldest first.
    running: Vec<Running>,
    /// The outputs so far of each job that has begun.
    finished: HashMap<JobId, Vec<Sequence>>,
}

impl Scheduler {
    pub fn new(chat: Arc<Chat>, device: Device, limits: Limits) -> Self {
        // A GPU's attention takes each page as a sequence of its own, and wants them long.
        let pages = PageAllocator::new(limits.cache_tokens, if device.is_cuda() { 256 } else { 16 });
        let (runner, prefixes, undecided, unscored, waiting, running, finished) = Default::default();

        Self {
            chat,
            limits,
            pages,
            runner,
            prefixes,
            activation_cache: ActivationCache::new(limits.activation_cache_tokens, limits.caches_logits),
            are_activations_old: false,
            preemptions: 0,
            verdict_depth: 1.0,
            undecided,
            unscored,
            waiting,
            running,
            finished,
        }
    }

    pub fn submit(&mut self, job_id: JobId, job: Job) {
        if std::mem::take(&mut self.are_activations_old) {
            self.activation_cache.clear();
        }
        match job {
            Job::Generate(job) => {
                let job = Rc::new(job);
                self.waiting.push_back((0..job.samples.len()).map(|n| Sequence::new(job_id, job.clone(), n)).collect());
            }
            Job::Decide(prompt) if self.verdict_depth < 1.0 => {
                self.undecided.push((job_id, [&[prompt[0] | SHALLOW], &prompt[1..]].concat().into()));
            }
            Job::Decide(prompt) => self.undecided.push((job_id, prompt)),
            Job::Score(samples) => self.unscored.push_back((job_id, samples)),
        }
    }

    pub fn unstarted(&self) -> impl Iterator<Item = JobId> {
        let waiting = self.waiting.iter().map(|siblings| siblings[0].job_id);
        let others = self.undecided.iter().map(|job| job.0).chain(self.unscored.iter().map(|job| job.0));
        others.chain(waiting.filter(|job_id| !self.finished.contains_key(job_id)))
    }

    /// Also frees the KV cache's memory, unless sequences are running.
    pub fn reset_prefix_cache(&mut self) {
        (self.prefixes, self.are_activations_old) = (PrefixCache::default(), true);
        if self.pages.reset() {
            self.runner = ModelRunner::default();
        }
    }

    pub fn step(&mut self, model: &Transformer, grammars: &mut Grammars) -> Result<Vec<(JobId, JobOutput)>> {
        if let Some(decided) = self.decide(model)? {
            return Ok(decided);
        }
        if let Some((job_id, samples)) = self.unscored.pop_front() {
            return Ok(vec![(job_id, JobOutput::LogProbs(train::log_probs(model, grammars, &samples, self.limits)?))]);
        }
        // Verdicts that found no room get it before new sequences do.
        if !(self.undecided.is_empty() && self.prefill(model, grammars)?) {
            self.decode(model, grammars)?;
        }
        let mut done = Vec::new();
        self.running.iter_mut().try_for_each(|running| running.sequence.look_for_stop(&self.chat))?;
        for running in self.running.extract_if(.., |running| running.sequence.is_over()) {
            let sequence = running.finish(&mut self.prefixes);
            let (job_id, wanted) = (sequence.job_id, sequence.job.samples.len());
            let finished = self.finished.entry(job_id).or_default();
            finished.push(sequence);
            if finished.len() == wanted {
                finished.sort_by_key(|sequence| sequence.index);
                let completions =
                    self.finished.remove(&job_id).into_iter().flatten().map(|sequence| sequence.completion);
                done.push((job_id, JobOutput::Completions(completions.collect())));
            }
        }
        Ok(done)
    }

    fn decide(&mut self, model: &Transformer) -> Result<Option<Vec<(JobId, JobOutput)>>> {
        // Prompts that share a prefix become neighbours, and so come before that prefix can be dropped.
        self.undecided.sort_by(|(_, a), (_, b)| a.cmp(b));
        let prompts = self.undecided.iter().map(|(_, prompt)| (prompt, 0));
        let Some((mut batch, taken)) = self.prefixes.plan(prompts, self.limits.pass_tokens, &mut self.pages) else {
            return Ok(None);
        };
        // A first token is an attention sink, which every layer needs.
        let mut rows = IndexSet::<usize>::from_iter(taken.iter().map(|prompt| prompt.row));
        for (row, token) in batch.tokens.iter_mut().enumerate().filter(|(_, token)| **token >= SHALLOW as usize) {
            *token -= SHALLOW as usize;
            rows.insert(row);
        }
        let depth = ((self.verdict_depth * model.layers.len() as f64).ceil() as usize).min(model.layers.len() - 1);
        let last = self.runner.run_for(Wanted { rows: Vec::from_iter(rows), depth }, model, batch, &self.pages);
        let hidden = model.norm.forward(&last.narrow(0, 0, taken.len() as i64));
        // Only the head's rows for yes and no are needed, so they can be had in single precision.
        let [yes, no] = self.chat.verdict_tokens()?.map(|tokens| {
            let rows = model.lm_head.tensor.index_select(0, &Tensor::from_slice(&tokens).to(model.device));
            hidden.to_kind(Kind::Float).mm(&rows.to_kind(Kind::Float).tr()).logsumexp(1, false)
        });
        let decided = self.undecided.drain(..taken.len()).zip(Vec::<f32>::try_from(yes - no)?);
        Ok(Some(decided.map(|((job_id, _), odds)| (job_id, JobOutput::YesLogOdds(odds))).collect()))
    }

    /// Admits waiting sequences, in order, while each that runs could have one more page. Returns whether it took any.
    fn prefill(&mut self, model: &Transformer, grammars: &mut Grammars) -> Result<bool> {
        let counts = self.waiting.iter().scan(self.running.len(), |count, siblings| {
            // With nothing else running, the first must begin however little room it leaves.
            let reserved = if *count == 0 { 0 } else { *count + siblings.len() };
            *count += siblings.len();
            (*count <= MAX_SEQUENCES).then_some(reserved)
        });
        let prompts = self.waiting.iter().zip(counts).map(|(siblings, reserved)| (siblings[0].prompt(), reserved));
        let Some((batch, taken)) = self.prefixes.plan(prompts, self.limits.pass_tokens, &mut self.pages) else {
            return Ok(false);
        };
        let (first, mut rows) = (self.running.len(), Vec::new());
        for (row, (siblings, prompt)) in self.waiting.drain(..taken.len()).zip(&taken).enumerate() {
            let prefix = self.prefixes.pin(prompt);
            self.finished.entry(siblings[0].job_id).or_default();
            rows.extend(siblings.iter().map(|_| row));
            self.running
                .extend(siblings.into_iter().map(|sequence| Running::new(sequence, prefix.clone(), prompt.hash)));
        }
        let admitted = &mut self.running[first..];
        let activation_cache = is_for_training(admitted).then_some(&mut self.activation_cache);
        let last = self.runner.run(model, batch, &self.pages, activation_cache);
        let logits = model.logits(&last.index_select(0, &model.indices(taken.iter().map(|prompt| prompt.row))));
        self.activation_cache.keep_logits(taken.iter().map(|prompt| prompt.hash), &logits);
        Running::sample_next(admitted, model, &logits.index_select(0, &model.indices(rows)), grammars)?;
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
        let batch = Running::plan(&mut self.running, &mut self.pages);
        let activation_cache = is_for_training(&self.running).then_some(&mut self.activation_cache);
        let logits = self.runner.decode(model, batch, &self.pages, activation_cache)?;
        self.activation_cache.keep_logits(self.running.iter().map(|running| running.hash), &logits);
        Running::sample_next(&mut self.running, model, &logits, grammars)
    }
}

fn is_for_training(running: &[Running]) -> bool {
    running.iter().any(|running| running.sequence.job.is_for_training)
}
