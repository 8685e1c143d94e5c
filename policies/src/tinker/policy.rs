//! A model on a server as the actors see it.

use std::{
    cell::{Cell, RefCell},
    path::Path,
    rc::Rc,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use futures::future::join_all;
use rubrium_actors::{
    Draw, Failure, Form, Metrics, Policy, Request, Sample, Sampling, Tokenizer, Tokens, Update, Usage, Verdict,
    run_folder::MODEL,
};

use super::{
    checkpoint::Note,
    judge::Judge,
    learn::{Scored, learn, rows},
    probe::Habits,
    sampler::{Params, Sampler},
    tenancy::Tenant,
    trainer::{Reduction, Trainer},
};
use crate::{
    NO_GRAMMAR,
    text::{Chat, Completion, TextFiles},
};

pub struct TinkerPolicy {
    pub chat: Chat,
    pub texts: TextFiles,
    pub revision: Option<String>,
    pub weights: Weights,
    pub tenant: Rc<Tenant>,
}

pub enum Weights {
    Frozen(Rc<Sampler>),
    Trained(Box<Training>),
}

pub struct Training {
    pub trainer: Trainer,
    pub habits: Habits,
    /// See [`Load::rescores`](rubrium_actors::Load::rescores).
    pub rescores: bool,
    /// Whether the weights are still those that last sampled.
    pub is_on_policy: Cell<bool>,
    pub note: RefCell<Note>,
}

impl TinkerPolicy {
    async fn sampler(&self) -> Result<Rc<Sampler>> {
        match &self.weights {
            Weights::Frozen(sampler) => Ok(sampler.clone()),
            Weights::Trained(training) => training.trainer.sampler().await,
        }
    }

    fn training(&self) -> Result<&Training> {
        if let Weights::Trained(training) = &self.weights { Some(&**training) } else { None }.context("it is frozen")
    }

    /// The server takes either end tokens or stop strings, so it goes on past these.
    fn cut_at_stop(&self, mut completion: Completion, stops: &[String]) -> Result<Completion> {
        let has_stop = |length: usize| {
            let text = self.chat.decode(&completion.tokens[..length])?;
            anyhow::Ok(stops.iter().any(|stop| text.contains(stop)))
        };
        if stops.is_empty() || !has_stop(completion.tokens.len())? {
            return Ok(completion);
        }
        let lengths = Vec::from_iter(0..completion.tokens.len());
        let length = lengths.partition_point(|&length| !has_stop(length).unwrap_or(false));
        completion.tokens.truncate(length);
        completion.log_probs.truncate(length);
        Ok(Completion { ended: false, stopped: true, ..completion })
    }

    /// Replaces the log-probabilities that came with samples, where those are not what a learner needs.
    async fn rescore(&self, request: &Request, sampling: &Sampling, samples: &mut [Sample]) -> Result<(), Failure> {
        let Weights::Trained(training) = &self.weights else { return Ok(()) };
        training.is_on_policy.set(true);
        let tokens: Vec<_> = samples.iter().filter_map(|sample| sample.ids.clone()).collect();
        let Sampling { temperature, top_k, top_p, .. } = *sampling;
        let is_narrowed = temperature == Some(0.0) || top_k.is_some_and(|k| k > 0) || top_p.is_some_and(|p| p < 1.0);
        let all = if tokens.iter().any(|tokens| tokens.temperature != 1.0) {
            // No learner reads them.
            return Ok(());
        } else if training.rescores {
            let scored = Scored::by_trainer(&training.trainer, tokens.iter().map(AsRef::as_ref)).await?;
            let read: usize = scored.iter().map(Scored::tokens).sum();
            request.spend(Usage { cost: read as f64 * training.trainer.session.price.train / 1e6, ..Usage::default() });
            scored.iter().map(Scored::log_probs).collect()
        } else if training.habits.renormalises && is_narrowed {
            self.log_probs(request, &tokens).await?
        } else {
            return Ok(());
        };
        drop(tokens);
        for (ids, log_probs) in samples.iter_mut().filter_map(|sample| sample.ids.as_mut()).zip(all) {
            Arc::make_mut(ids).log_probs = log_probs;
        }
        Ok(())
    }
}

/// No call is dropped when another beside it fails, since it would then still be on the server at the next update.
#[async_trait(?Send)]
impl Policy for TinkerPolicy {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        let Draw { n, sampling, grammar: None } = draw else { return Err(anyhow!("it {NO_GRAMMAR}").into()) };
        let prompt = self.chat.prompt_for(request, sampling, false)?;
        let max_tokens = sampling.output_limit().min(self.chat.context_length() - prompt.ids.len());
        let params = Params { n: *n, sampling, max_tokens, seed: request.seed(), end_tokens: &self.chat.end_tokens };
        let completions = self.sampler().await?.sample(Some(request), &prompt.ids, params).await?;
        let sample = |completion| {
            self.chat.to_sample(&prompt, draw, request.tools(), self.cut_at_stop(completion, sampling.stop_strings())?)
        };
        let mut samples: Vec<Sample> = completions.into_iter().map(sample).collect::<Result<_>>()?;
        if !request.episode.held_out {
            self.rescore(request, sampling, &mut samples).await?;
        }
        Ok(samples)
    }

    async fn decide(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        Judge { chat: &self.chat, sampler: &*self.sampler().await?, request, sampling }.decide(form).await
    }

    async fn log_probs(&self, request: &Request, samples: &[Arc<Tokens>]) -> Result<Vec<Vec<f32>>, Failure> {
        self.chat.count_scored(samples)?;
        let sampler = self.sampler().await?;
        let score = async |sample: &Arc<Tokens>| {
            let rows = rows(sample)?;
            let found = join_all(rows.iter().map(|row| sampler.score(Some(request), &row.ids))).await;
            let found = found.into_iter().collect::<Result<Vec<_>, _>>()?;
            Ok(Scored(rows.into_iter().zip(found).collect()).log_probs())
        };
        join_all(samples.iter().map(score)).await.into_iter().collect()
    }

    async fn learn(&self, update: Update) -> Result<Metrics> {
        let Training { trainer, habits, is_on_policy, .. } = self.training()?;
        // Of the known servers, only SkyRL's JAX backend has this reduction.
        let decays_all = habits.reduction == Reduction::SequenceMean && update.optimiser.weight_decay > 0.0;
        ensure!(
            !decays_all || !self.tenant.neighbours().iter().any(|other| other.has_own_weights),
            "this server applies `weight_decay` to all its adapters, and another model has some there. Set it to 0"
        );
        learn(trainer, *habits, &update, is_on_policy.take()).await
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        let Training { trainer, note, .. } = self.training()?;
        let last = note.borrow().clone();
        note.replace(last.save(trainer, &self.texts, &folder.join(MODEL)).await?);
        Ok(())
    }

    fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        Some(&self.chat)
    }
}
