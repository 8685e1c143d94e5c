//! The torch policy: a Hugging Face model, sampled and trained through libtorch.

mod allocator;
mod binding;
mod chat;
mod chat_template;
pub mod doctor;
mod engine;
mod grammar;
mod hardware;
mod infer;
mod kernels;
mod lane;
mod memory;
mod model;
mod ranks;
#[cfg(test)]
mod tests;
mod trail;
mod train;
mod tree;

use std::{cell::RefCell, num::NonZeroUsize, path::Path, rc::Rc, sync::Arc};

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use futures::future::try_join_all;
use rubrium_actors::{
    Draw, Failure, Footprint, Form, Load, Metrics, Policy, PolicySpec, Request, Sample, Sampling, Skip, Tokenizer,
    Tokens, Update, Usage, Verdict, checkpoint::Digests, split_thinking,
};
use serde::Deserialize;
use tch::{Device, Kind};

pub use self::{allocator::set_up_memory, model::merge as merge_adapters, ranks::join_peers};
use self::{
    chat::Chat,
    engine::Engine,
    hardware::{DeviceChoice, Precision},
    infer::{Choice, Completion, Done, Generate, Job, MOST_SEQUENCES},
    kernels::KernelChoice,
    lane::Lane,
    memory::{Costs, Wishes},
    model::{Compute, Lora, ModelFiles, Source},
    ranks::Ranks,
};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TorchSpec {
    /// A name on the Hugging Face Hub, or a folder.
    weights: String,
    #[serde(default)]
    device: DeviceChoice,
    #[serde(default)]
    dtype: Precision,
    #[serde(default)]
    kernels: KernelChoice,
    /// Trains adapters, and leaves the model's own weights as they are.
    lora: Option<Lora>,
    /// What its device has for the run's models, if not what is free.
    memory_gb: Option<f64>,
    /// The most tokens whose keys and values are held.
    cache_tokens: Option<NonZeroUsize>,
    /// The most distinct tokens in one forward pass, unless one sequence alone has more.
    pass_tokens: Option<NonZeroUsize>,
    /// Whether each layer's activations are computed again for the backward pass, instead of being kept.
    recompute: Option<bool>,
}

impl TorchSpec {
    /// Reads no weights.
    async fn survey(&self, load: Load<'_>, ranks: &Ranks) -> Result<(Source, Costs)> {
        let compute = self.compute(load, ranks)?;
        let source = match load.checkpoint {
            Some(checkpoint) => Source::in_folder(&checkpoint.join(engine::MODEL_FOLDER), self.lora).await?,
            None => Source::find(&self.weights, load.revision, self.lora).await?,
        };
        let [cache_tokens, pass_tokens] = [self.cache_tokens, self.pass_tokens].map(|tokens| tokens.map(usize::from));
        let wishes = Wishes { cache_tokens, pass_tokens, recompute: self.recompute, longest: load.longest };
        let size = load.gpus.map_or(ranks.size, |gpus| gpus.count.get());
        let costs = Costs::new(&source, compute, load.trainable.then_some(size), wishes);
        Ok((source, costs))
    }

    fn compute(&self, load: Load<'_>, ranks: &Ranks) -> Result<Compute> {
        let (device, kind) = match self.planned_gpu(load) {
            Some(gpu) if matches!(self.dtype, Precision::Float32) => (gpu, Kind::Float),
            Some(gpu) => (gpu, Kind::BFloat16),
            None => {
                let device = self.device.resolve(ranks.local_rank)?;
                (device, self.dtype.resolve(device))
            }
        };
        Ok(Compute { device, kind, kernels: self.kernels })
    }

    /// Which of the GPUs that are planned for the first rank would take. It need not exist, so nothing may ask it.
    fn planned_gpu(&self, load: Load<'_>) -> Option<Device> {
        load.gpus.and(match self.device {
            DeviceChoice::Cpu => None,
            DeviceChoice::Auto => Some(Device::Cuda(0)),
            DeviceChoice::Cuda(index) => Some(Device::Cuda(index.unwrap_or(0))),
        })
    }
}

#[async_trait(?Send)]
impl PolicySpec for TorchSpec {
    fn problems(&self) -> Vec<String> {
        let numbers = [("memory_gb", self.memory_gb), ("lora.alpha", self.lora.map(Lora::alpha))];
        let bad =
            numbers.into_iter().filter(|(_, number)| number.is_some_and(|number| !number.is_finite() || number <= 0.0));
        bad.map(|(key, _)| format!("`{key}` must be a positive number")).collect()
    }

    async fn footprint(&self, load: Load<'_>) -> Result<Option<Footprint>> {
        let ranks = Ranks::current();
        let (source, costs) = self.survey(load, &ranks).await?;
        let free = match load.gpus {
            Some(gpus) if costs.compute.device.is_cuda() => gpus.free,
            Some(gpus) => hardware::free_memory(Device::Cpu, gpus.count.get())?,
            None => hardware::free_memory(costs.compute.device, ranks.local_size)?,
        };
        let stated = self.memory_gb.map(|gigabytes| (gigabytes * 1e9) as usize);
        Ok(Some(costs.footprint(&source, free, stated)))
    }

    async fn sizes(&self, load: Load<'_>) -> Result<Vec<(&'static str, usize)>> {
        let limits = self.survey(load, &Ranks::current()).await?.1.limits(load.room);
        Ok(vec![("cache_tokens", limits.cache_tokens), ("pass_tokens", limits.pass_tokens)])
    }

    fn trains_across_ranks(&self) -> bool {
        true
    }

    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>> {
        Ok(Rc::new(TorchPolicy::load(self, load, Ranks::current()).await?))
    }
}

/// The part on the actors' thread: it turns requests into tokens and back. The tensors live on the lane's thread.
struct TorchPolicy {
    chat: Arc<Chat>,
    vocabulary: i64,
    cache_tokens: usize,
    lane: Rc<Lane>,
    engine: usize,
    rescores: bool,
    revision: Option<String>,
    /// The latest step, and the summed entropy and the number of the tokens that were sampled in it.
    sampled: RefCell<(u64, [f64; 2])>,
}

impl TorchPolicy {
    async fn load(spec: &TorchSpec, load: Load<'_>, ranks: Arc<Ranks>) -> Result<Self> {
        let (source, costs) = spec.survey(load, &ranks).await?;
        let compute = costs.compute;
        spec.device.check_among(&*ranks, compute.device)?;
        hardware::check_support(compute)?;
        eprintln!("  {} runs on {}", source.base, hardware::describe(compute));
        if compute.device.is_cuda() {
            doctor::check(&source, compute)?;
        }
        let files = ModelFiles::fetch(source).await?;
        let chat = Arc::new(Chat::load(&files, &files.source.config)?);
        let limits = costs.limits(load.room);
        let (vocabulary, cache_tokens) = (files.source.config.vocabulary, limits.cache_tokens);
        let revision = files.source.revision.clone();
        let setup = engine::Setup {
            files,
            chat: chat.clone(),
            compute,
            limits,
            ranks: load.trainable.then_some(ranks),
            checkpoint: load.checkpoint.map(Path::to_owned),
        };
        let lane = Lane::of(compute.device)?;
        let engine = lane.add(move || Engine::load(setup)).await?;
        Ok(Self {
            chat,
            vocabulary,
            cache_tokens,
            lane,
            engine,
            rescores: load.rescores,
            revision,
            sampled: RefCell::default(),
        })
    }

    /// `direct` is for an output that must begin at once, with no thinking before it.
    fn prompt(&self, request: &Request, sampling: &Sampling, direct: bool) -> Result<chat::Prompt, Failure> {
        let messages = request.messages()?;
        let prompt = if direct {
            self.chat.direct_prompt(&messages)
        } else {
            self.chat.open_prompt(&messages, sampling.thinking)
        }?;
        let limit = sampling.prompt_limit().min(self.chat.context_length() - 1);
        if prompt.ids.len() > limit {
            let detail = format!("the prompt has {} tokens, and the limit is {limit}", prompt.ids.len());
            return Err(Failure::skip(Skip::PROMPT_TOO_LONG, detail));
        }
        Ok(prompt)
    }

    fn check_room(&self, tokens: usize) -> Result<(), Failure> {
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
        match self.lane.submit(self.engine, request, Job::Score(samples)).await? {
            Done::LogProbs(all) if all.iter().flatten().all(|log_prob| log_prob.is_finite()) => Ok(all),
            _ => Err(anyhow!("the model's logits are not finite").into()),
        }
    }

    /// Any verdict but a bare Yes or No is written greedily under its form's grammar, so a retry would change nothing.
    async fn write_verdict(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        const TOKENS_PER_ITEM: usize = 24;
        let reasons = if form.reasoning { sampling.output_limit() } else { 0 };
        let max_tokens = NonZeroUsize::new(reasons + TOKENS_PER_ITEM * (1 + form.items.unwrap_or(1)));
        let sampling = Sampling { temperature: Some(0.0), max_tokens, ..*sampling };
        let draw = Draw { n: 1, sampling, grammar: Some(form.grammar(reasons).into()) };
        let reply = self.generate(request, &draw, false).await?.0.remove(0);
        let read = if reply.truncated { Err(anyhow!("it was cut off")) } else { form.read(&reply.text, "") };
        read.map_err(|error| Failure::skip(Skip::UNREADABLE_VERDICT, format!("the verdict is unreadable: {error}")))
    }

    fn to_sample(
        &self,
        prompt: &chat::Prompt,
        temperature: f64,
        grammar: Option<Arc<str>>,
        completion: Completion,
    ) -> Result<Sample> {
        let Completion { tokens, log_probs, ended, .. } = completion;
        let output = self.chat.decode(&tokens[..tokens.len() - usize::from(ended)])?;
        let (thinking, text) = split_thinking(&output, prompt.opens_thinking);
        Ok(Sample {
            text: text.into(),
            thinking: thinking.into(),
            length: tokens.len(),
            prompt_tokens: prompt.ids.len(),
            truncated: !ended,
            ids: Some(Arc::new(Tokens { prompt: prompt.ids.clone(), output: tokens, log_probs, temperature, grammar })),
            ..Sample::default()
        })
    }

    /// The samples, and the summed entropy of all their tokens.
    async fn generate(
        &self,
        request: &Request,
        draw: &Draw,
        is_for_training: bool,
    ) -> Result<(Vec<Sample>, f64), Failure> {
        let prompt = self.prompt(request, &draw.sampling, draw.grammar.is_some())?;
        let max_tokens = draw.sampling.output_limit().min(self.chat.context_length() - prompt.ids.len());
        self.check_room(prompt.ids.len() + max_tokens)?;
        let stops = draw.grammar.is_some() || draw.sampling.ignore_eos != Some(true);
        let whole = Generate {
            prompt: prompt.ids.clone(),
            samples: 0..draw.n,
            seed: request.seed(),
            max_tokens,
            choice: Choice::from(draw.sampling),
            end_tokens: if stops { self.chat.end_tokens.clone() } else { Vec::new() },
            is_for_training,
            grammar: draw.grammar.clone(),
        };
        let parts = (0..draw.n).step_by(MOST_SEQUENCES).map(|first| {
            let part = Generate { samples: first..draw.n.min(first + MOST_SEQUENCES), ..whole.clone() };
            self.lane.submit(self.engine, request, Job::Generate(part))
        });
        let completions: Vec<_> = try_join_all(parts).await?.into_iter().flat_map(Done::into_completions).collect();
        let entropy = completions.iter().map(|completion| completion.entropy).sum();
        let sample = |completion| self.to_sample(&prompt, whole.choice.scale(), draw.grammar.clone(), completion);
        let samples: Vec<Sample> = completions.into_iter().map(sample).collect::<Result<_>>()?;
        request.spend(Usage::tokens(prompt.ids.len(), samples.iter().map(|sample| sample.length).sum()));
        Ok((samples, entropy))
    }
}

#[async_trait(?Send)]
impl Policy for TorchPolicy {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        let (mut samples, entropy) = self.generate(request, draw, !request.episode.held_out).await?;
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
        let prompt = self.prompt(request, sampling, true)?.ids;
        self.check_room(prompt.len())?;
        request.spend(Usage::tokens(prompt.len(), 0));
        match self.lane.submit(self.engine, request, Job::Decide(prompt)).await? {
            Done::YesLogOdds(odds) if odds.is_finite() => Ok((odds > 0.0).into()),
            _ => Err(anyhow!("the model's logits are not finite").into()),
        }
    }

    async fn log_probs(&self, request: &Request, samples: &[Arc<Tokens>]) -> Result<Vec<Vec<f32>>, Failure> {
        for Tokens { prompt, output, .. } in samples.iter().map(Arc::as_ref) {
            if let Some(id) = prompt.iter().chain(output).find(|&&id| i64::from(id) >= self.vocabulary) {
                return Err(anyhow!("the token {id} is outside its vocabulary").into());
            }
            let (length, limit) = (prompt.len() + output.len(), self.chat.context_length());
            if length > limit {
                let detail = format!("a prompt and its output have {length} tokens, and the limit is {limit}");
                return Err(Failure::skip(Skip::PROMPT_TOO_LONG, detail));
            }
        }
        // As in sampling, a prompt counts once for all its outputs.
        let prompts = samples.chunk_by(|a, b| a.prompt == b.prompt).map(|same| same[0].prompt.len());
        request.spend(Usage::tokens(prompts.chain(samples.iter().map(|sample| sample.output.len())).sum(), 0));
        self.score(request, samples.into()).await
    }

    async fn learn(&self, update: Update) -> Result<Metrics> {
        let (_, sampled) = self.sampled.take();
        self.lane.with(self.engine, move |engine| engine.learn(&update, sampled)).await
    }

    async fn forget(&self) -> Result<()> {
        // A dropped episode may have left jobs behind, which would fill the cache again.
        self.lane.drained().await;
        let forget = |engine: &mut Engine| {
            engine.inference.forget();
            Ok(())
        };
        self.lane.with(self.engine, forget).await
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        self.save_hashed(folder).await.map(drop)
    }

    async fn save_hashed(&self, folder: &Path) -> Result<Digests> {
        let folder = folder.to_owned();
        self.lane.with(self.engine, move |engine| engine.save(&folder)).await
    }

    fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        Some(&*self.chat)
    }
}
