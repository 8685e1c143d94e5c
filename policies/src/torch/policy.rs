//! A loaded model as the actors see it: it turns requests into tokens and back, and leaves the tensors to its worker.

use std::{cell::RefCell, num::NonZeroUsize, path::Path, rc::Rc, sync::Arc};

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use futures::future::try_join_all;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{
    Digests, Draw, Failure, Form, Metrics, Policy, Request, Sample, Sampling, Skip, TokenChoice, Tokenizer, Tokens,
    Update, Usage, Verdict,
};

use super::{
    engine::{Engine, Setup},
    infer::{Generate, Job, JobOutput, MAX_SEQUENCES, SamplingParams},
    worker::DeviceWorker,
};
use crate::text::{Chat, Completion, Prompt};

/// It lives on the actors' thread.
pub struct TorchPolicy {
    pub(super) chat: Arc<Chat>,
    cache_tokens: usize,
    pub(super) worker: Rc<DeviceWorker>,
    pub(super) engine: usize,
    rescores: bool,
    revision: Option<String>,
    /// The latest step, and the summed entropy and the number of the tokens that were sampled in it.
    sampled: RefCell<(u64, [f64; 2])>,
}

impl TorchPolicy {
    /// Loads the weights, on their device's worker.
    pub async fn start(setup: Setup, rescores: bool) -> Result<Self> {
        let (chat, cache_tokens) = (setup.chat.clone(), setup.limits.cache_tokens);
        let revision = setup.files.source.revision.clone();
        let worker = DeviceWorker::of(setup.compute.device)?;
        let engine = worker.add(setup).await?;
        Ok(Self { chat, cache_tokens, worker, engine, rescores, revision, sampled: RefCell::default() })
    }

    fn check_fits_kv_cache(&self, tokens: usize) -> Result<(), Failure> {
        if tokens > self.cache_tokens {
            let detail = format!("`cache_tokens` is {}, but one sequence needs {tokens}", self.cache_tokens);
            return Err(Failure::skip(Skip::PROMPT_TOO_LONG, detail));
        }
        Ok(())
    }

    /// Puts the trainer's log-probabilities in place of the sampler's, while the weights are still those that sampled.
    async fn rescore(&self, request: &Request, samples: &mut [Sample]) -> Result<(), Failure> {
        let all = self.score(request, samples.iter().filter_map(|sample| sample.ids.clone()).collect()).await?;
        for (ids, log_probs) in samples.iter_mut().filter_map(|sample| sample.ids.as_mut()).zip(all) {
            Arc::make_mut(ids).log_probs = log_probs;
        }
        Ok(())
    }

    async fn score(&self, request: &Request, samples: Vec<Arc<Tokens>>) -> Result<Vec<Vec<f32>>, Failure> {
        match self.worker.submit(self.engine, request, Job::Score(samples)).await? {
            JobOutput::LogProbs(all) if all.iter().flatten().all(|log_prob| log_prob.is_finite()) => Ok(all),
            _ => Err(anyhow!("the model's logits are not finite").into()),
        }
    }

    /// Any verdict but a bare Yes or No is written under its form's grammar.
    async fn write_verdict(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        const TOKENS_PER_ITEM: usize = 24;
        let reasons = if form.reasoning { sampling.output_limit() } else { 0 };
        let max_tokens = NonZeroUsize::new(reasons + TOKENS_PER_ITEM * (1 + form.items.unwrap_or(1)));
        let sampling = Sampling { temperature: sampling.temperature.or(Some(0.0)), max_tokens, ..*sampling };
        let draw = Draw { n: 1, sampling, grammar: Some(form.grammar(reasons).into()) };
        // A grammar lets a level be spelt in pieces of any length, so there are more tokens to weigh than levels.
        let (_, mut completions) = self.generate(request, &draw, false, 4 * form.levels.names().len()).await?;
        let Completion { tokens, top, ended, .. } = completions.remove(0);
        let reply = self.chat.decode(&tokens[..tokens.len() - usize::from(ended)])?;
        let read = if ended { form.read(&reply, "") } else { Err(anyhow!("it was cut off")) };
        let verdict = read
            .map_err(|error| Failure::skip(Skip::UNREADABLE_VERDICT, format!("the verdict is unreadable: {error}")))?;
        let spelt = |(token, log_prob): (u32, f64)| anyhow::Ok((self.chat.spell(token)?, log_prob));
        let choice = |top: Vec<(u32, f64)>| {
            let mut top: Vec<_> =
                top.into_iter().filter(|(_, log_prob)| log_prob.is_finite()).map(spelt).collect::<Result<_>>()?;
            Ok(TokenChoice { chosen: top.pop().context("the model's logits are not finite")?, top })
        };
        Ok(form.weigh(verdict, &reply, &top.into_iter().map(choice).collect::<Result<Vec<_>>>()?))
    }

    async fn generate(
        &self,
        request: &Request,
        draw: &Draw,
        is_for_training: bool,
        top_logprobs: usize,
    ) -> Result<(Prompt, Vec<Completion>), Failure> {
        let prompt = self.chat.prompt_for(request, &draw.sampling, draw.grammar.is_some())?;
        let max_tokens = draw.sampling.output_limit().min(self.chat.context_length() - prompt.ids.len());
        self.check_fits_kv_cache(prompt.ids.len() + max_tokens)?;
        let stops = draw.grammar.is_some() || draw.sampling.ignore_eos != Some(true);
        let whole = Generate {
            prompt: prompt.ids.clone(),
            samples: 0..draw.n,
            seed: request.seed(),
            max_tokens,
            params: SamplingParams::from(draw.sampling),
            end_tokens: if stops { self.chat.end_tokens.clone() } else { Vec::new() },
            stop: if draw.grammar.is_some() { &[] } else { draw.sampling.stop_strings() },
            is_turn: request.conversation.is_some(),
            is_for_training,
            top_logprobs,
            grammar: draw.grammar.clone(),
        };
        let parts = (0..draw.n).step_by(MAX_SEQUENCES).map(|first| {
            let part = Generate { samples: first..draw.n.min(first + MAX_SEQUENCES), ..whole.clone() };
            self.worker.submit(self.engine, request, Job::Generate(part))
        });
        let completions: Vec<_> =
            try_join_all(parts).await?.into_iter().flat_map(JobOutput::into_completions).collect();
        request.spend(Usage::tokens(prompt.ids.len(), completions.iter().map(|one| one.tokens.len()).sum()));
        Ok((prompt, completions))
    }
}

#[async_trait(?Send)]
impl Policy for TorchPolicy {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        let (prompt, completions) = self.generate(request, draw, !request.episode.held_out, 0).await?;
        let entropy: f64 = completions.iter().map(|completion| completion.entropy).sum();
        let sample = |completion| self.chat.to_sample(&prompt, draw, request.tools(), completion);
        let mut samples: Vec<Sample> = completions.into_iter().map(sample).collect::<Result<_>>()?;
        if self.rescores && !request.episode.held_out {
            self.rescore(request, &mut samples).await?;
        }
        if !request.episode.held_out {
            let mut sampled = self.sampled.borrow_mut();
            if sampled.0 != request.episode.step {
                *sampled = (request.episode.step, [0.0; 2]);
            }
            sampled.1[0] += entropy;
            sampled.1[1] += samples.iter().map(|sample| sample.length as f64).sum::<f64>();
        }
        Ok(samples)
    }

    async fn decide(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        if *form != Form::default() {
            return self.write_verdict(request, form, sampling).await;
        }
        let prompt = self.chat.prompt_for(request, sampling, true)?.ids;
        self.check_fits_kv_cache(prompt.len())?;
        request.spend(Usage::tokens(prompt.len(), 0));
        match self.worker.submit(self.engine, request, Job::Decide(prompt)).await? {
            JobOutput::YesLogOdds(odds) if odds.is_finite() => {
                let sigmoid = |temperature: f64| 1.0 / (1.0 + (-f64::from(odds) / temperature).exp());
                let is_yes = match sampling.temperature.filter(|&temperature| temperature > 0.0) {
                    Some(temperature) => ChaCha8Rng::seed_from_u64(request.seed()).random_bool(sigmoid(temperature)),
                    None => odds > 0.0,
                };
                Ok(Verdict { p: vec![sigmoid(1.0)], ..is_yes.into() })
            }
            _ => Err(anyhow!("the model's logits are not finite").into()),
        }
    }

    async fn log_probs(&self, request: &Request, samples: &[Arc<Tokens>]) -> Result<Vec<Vec<f32>>, Failure> {
        request.spend(Usage::tokens(self.chat.count_scored(samples)?, 0));
        self.score(request, samples.into()).await
    }

    async fn learn(&self, update: Update) -> Result<Metrics> {
        let (_, sampled) = self.sampled.take();
        self.worker.with(self.engine, move |engine| engine.learn(&update, sampled)).await
    }

    async fn forget(&self) -> Result<()> {
        // A dropped episode may have left jobs behind, which would fill the cache again.
        self.worker.drained().await;
        let forget = |engine: &mut Engine| {
            engine.scheduler.reset_prefix_cache();
            Ok(())
        };
        self.worker.with(self.engine, forget).await
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        self.save_hashed(folder).await.map(drop)
    }

    async fn save_hashed(&self, folder: &Path) -> Result<Digests> {
        let folder = folder.to_owned();
        self.worker.with(self.engine, move |engine| engine.save(&folder)).await
    }

    fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        Some(&*self.chat)
    }
}
