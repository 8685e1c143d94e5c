//! One output as it is sampled.

use std::rc::Rc;

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Kind, Tensor};

use super::{
    forward_batch::ForwardBatch,
    job::{Generate, JobId},
    pages::{Page, PageAllocator},
    prefix_cache::{PinnedPrefix, PrefixCache},
};
use crate::text::{Chat, Completion};
use crate::torch::{
    grammar::{Constraint, Grammars, masked},
    kernels::{Segment, upload},
    model::{PrefixHash, Transformer, extend_hash},
};

pub struct Sequence {
    pub job_id: JobId,
    pub job: Rc<Generate>,
    /// Among the job's samples.
    pub index: usize,
    pub completion: Completion,
    random: ChaCha8Rng,
    constraint: Option<Constraint>,
}

impl Sequence {
    pub fn new(job_id: JobId, job: Rc<Generate>, index: usize) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(job.seed);
        random.set_stream((job.samples.start + index) as u64);
        Self { job_id, job, index, completion: Completion::default(), random, constraint: None }
    }

    /// What must be in the KV cache for it to go on.
    pub fn prompt(&self) -> Vec<u32> {
        [&self.job.prompt, &self.completion.tokens[..]].concat()
    }

    pub fn is_over(&self) -> bool {
        self.completion.ended || self.completion.stopped || self.completion.tokens.len() >= self.job.max_tokens
    }

    pub fn look_for_stop(&mut self, chat: &Chat) -> Result<()> {
        let Some(longest) = self.job.stop.iter().map(String::len).max() else { return Ok(()) };
        // A token has at least a byte. One more keeps a leading space, which a tokenizer may drop.
        let tokens = &self.completion.tokens;
        let tail = chat.decode(&tokens[tokens.len().saturating_sub(longest + 1)..])?;
        self.completion.stopped = self.job.stop.iter().any(|stop| tail.contains(stop));
        Ok(())
    }
}

/// A sequence that has a place in the KV cache.
pub struct Running {
    pub sequence: Sequence,
    /// Those that began together share it, and are neighbours.
    prefix: Rc<PinnedPrefix>,
    /// They hold what follows the prefix, which is `cached` tokens.
    pages: Vec<Page>,
    cached: usize,
    /// Of all that is cached.
    pub hash: PrefixHash,
}

impl Running {
    pub fn new(sequence: Sequence, prefix: Rc<PinnedPrefix>, hash: PrefixHash) -> Self {
        Self { sequence, prefix, pages: Vec::new(), cached: 0, hash }
    }

    /// A conversation's turn leaves its keys and values for the next one's prompt.
    pub fn finish(self, prefixes: &mut PrefixCache) -> Sequence {
        if self.sequence.job.is_turn {
            let mut tokens = self.sequence.prompt();
            tokens.pop();
            prefixes.adopt(&self.prefix, tokens, self.pages);
        }
        self.sequence
    }

    pub fn needs_page(&self) -> bool {
        self.pages.first().is_none_or(|page| self.cached == self.pages.len() * page.slots.len())
    }

    /// Plans a pass over each one's newest token. There must be a free page for each that needs one.
    pub fn plan(all: &mut [Self], pages: &mut PageAllocator) -> ForwardBatch {
        let mut batch = ForwardBatch::default();
        for siblings in all.chunk_by_mut(|a, b| Rc::ptr_eq(&a.prefix, &b.prefix)) {
            let rows = batch.tokens.len()..batch.tokens.len() + siblings.len();
            let prefix = siblings[0].prefix.slots.clone();
            batch.segments.push(Segment {
                queries: rows.clone().collect(),
                keys: prefix,
                is_causal: false,
                first_position: 0,
            });
            for (row, running) in rows.zip(siblings) {
                if running.needs_page() {
                    running.pages.push(pages.allocate());
                }
                let Sequence { job, completion: Completion { tokens, .. }, .. } = &running.sequence;
                let mut keys: Vec<_> = running.pages.iter().map(|page| page.slots.clone()).collect();
                let last = keys.last_mut().expect("was just seen to");
                last.end = last.start + running.cached % pages.size + 1;
                (running.cached, running.hash) =
                    (running.cached + 1, extend_hash(running.hash, tokens[tokens.len() - 1]));
                batch.tokens.push(tokens[tokens.len() - 1] as usize);
                batch.positions.push(job.prompt.len() + tokens.len() - 1);
                batch.slots.push(last.end - 1);
                batch.hashes.push(running.hash);
                let first_position = job.prompt.len() + tokens.len() - running.cached;
                batch.segments.push(Segment { queries: vec![row], keys, is_causal: false, first_position });
            }
        }
        batch
    }

    /// Draws a token for each from its row of `logits`, on the device. Only the outcomes come back, all at once.
    /// Nothing waits before that, so the host finds the grammars' masks while the device still computes the logits.
    pub fn sample_next(all: &mut [Self], model: &Transformer, logits: &Tensor, grammars: &mut Grammars) -> Result<()> {
        let mut all: Vec<&mut Sequence> = all.iter_mut().map(|running| &mut running.sequence).collect();
        let uniform: Vec<f32> = all.iter_mut().map(|sequence| sequence.random.random()).collect();
        let uniform = upload(&uniform, model.device);
        let mut allowed = Vec::new();
        for Sequence { job, completion, constraint, .. } in all.iter_mut().map(|sequence| &mut **sequence) {
            if completion.tokens.is_empty() {
                *constraint = grammars.start(job.grammar.as_ref())?;
            }
            let previous = completion.tokens.last().copied();
            allowed.push(constraint.as_mut().map(|constraint| constraint.allowed_after(previous)).transpose()?);
        }

        let sampling_key = |row: usize| (all[row].job.params, all[row].constraint.is_some(), all[row].job.top_logprobs);
        let mut tops = Vec::new();
        let (mut left, mut order, mut outcomes) = ((0..all.len()).collect::<Vec<_>>(), Vec::new(), Vec::new());
        while let Some(first) = left.first().map(|&row| sampling_key(row)) {
            let (rows, params): (Vec<usize>, _) =
                (left.extract_if(.., |row| sampling_key(*row) == first).collect(), first.0);
            let some = (rows.len() < all.len()).then(|| model.indices(rows.iter().copied()));
            let own =
                |all: &Tensor| some.as_ref().map_or_else(|| all.shallow_clone(), |rows| all.index_select(0, rows));
            let logits = masked(own(logits), &rows.iter().filter_map(|&row| allowed[row].take()).collect::<Vec<_>>());
            let softmax = model.kernels.softmax(&logits, params.scale(), Kind::Float, true);
            let tokens = params.sample_tokens(&softmax.probabilities, &own(&uniform));
            let log_probs = softmax.log_probs(&logits, params.scale(), &tokens);
            if first.2 > 0 {
                tops.push((rows.clone(), likeliest(&logits, first.2, &tokens)));
            }
            let columns = [tokens, log_probs].into_iter().chain(softmax.entropies);
            outcomes.push(Tensor::cat(&columns.map(|column| column.to_kind(Kind::Double)).collect::<Vec<_>>(), 1));
            order.extend(rows);
        }

        let outcomes = Vec::<f64>::try_from(Tensor::cat(&outcomes, 0).view(-1))?;
        for (row, &[token, log_prob, entropy]) in order.into_iter().zip(outcomes.as_chunks().0) {
            ensure!(log_prob.is_finite(), "the model's logits are not finite");
            let Sequence { job, completion, .. } = &mut *all[row];
            completion.tokens.push(token as u32);
            completion.log_probs.push(log_prob as f32);
            completion.entropy += entropy;
            completion.ended = job.end_tokens.contains(&(token as u32));
        }
        for (rows, top) in tops {
            let top = Vec::<f64>::try_from(top.view(-1))?;
            for (&row, own) in rows.iter().zip(top.chunks(top.len() / rows.len())) {
                all[row]
                    .completion
                    .top
                    .push(own.as_chunks().0.iter().map(|&[token, log_prob]| (token as u32, log_prob)).collect());
            }
        }
        Ok(())
    }
}

/// `[rows, count + 1, 2]`: the likeliest tokens and then the chosen one, each with its log-probability.
fn likeliest(logits: &Tensor, count: usize, chosen: &Tensor) -> Tensor {
    let tokens = Tensor::cat(&[&logits.topk(logits.size()[1].min(count as i64), 1, true, true).1, chosen], 1);
    let log_probs = logits.log_softmax(1, Kind::Float).gather(1, &tokens, false);
    Tensor::stack(&[tokens, log_probs].map(|part| part.to_kind(Kind::Double)), 2)
}
