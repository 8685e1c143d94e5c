//! One model on its device's worker thread: its weights, its scheduler and, if a learner names it, its trainer.

use std::{
    mem::take,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use rubrium_actors::{Digests, Metrics, Update};

use super::{
    binding::cuda,
    device::Compute,
    distributed::ProcessGroup,
    grammar::Grammars,
    infer::{JobId, JobOutput, Scheduler},
    model::{ActivationCache, FrozenWeights, Limits, ModelFiles, Trainable, Transformer},
    train::{AdamW, CheckpointLayout, RolloutState, Trainer},
};
use crate::text::Chat;

pub const MODEL_FOLDER: &str = "model";
const OPTIMISER_FOLDER: &str = "optimiser";

pub struct Setup {
    pub files: ModelFiles,
    pub chat: Arc<Chat>,
    pub compute: Compute,
    pub limits: Limits,
    pub verdict_depth: f64,
    /// Those that it is trained with. Absent for a frozen model.
    pub ranks: Option<Arc<ProcessGroup>>,
    pub checkpoint: Option<PathBuf>,
}

pub struct Engine {
    pub model: Transformer,
    pub scheduler: Scheduler,
    pub trainer: Option<Trainer>,
    pub grammars: Grammars,
    files: ModelFiles,
    /// Whether the weights are still those that last sampled.
    is_on_policy: bool,
}

impl Engine {
    pub fn load(setup: Setup, frozen: &mut FrozenWeights) -> Result<Self> {
        let Setup { files, chat, compute, limits, verdict_depth, ranks, checkpoint } = setup;
        ranks.iter().try_for_each(|ranks| ranks.warm_up(compute.device))?;
        let grammars = Grammars::new(chat.clone(), files.source.config.vocab_size as usize);
        let model = Transformer::load(&files, compute, Trainable::of(ranks.is_some(), files.source.lora), frozen)?;
        let saved = checkpoint.map(|folder| folder.join(OPTIMISER_FOLDER));
        let trainer = |ranks: Arc<ProcessGroup>| -> Result<Trainer> {
            let optimiser = AdamW::new(&model, &ranks, files.open_trained()?.as_ref(), saved.as_deref())?;
            Ok(Trainer { optimiser, ranks, limits })
        };
        let (trainer, mut scheduler) = (ranks.map(trainer).transpose()?, Scheduler::new(chat, compute.device, limits));
        scheduler.verdict_depth = verdict_depth;
        Ok(Self { model, scheduler, trainer, grammars, files, is_on_policy: true })
    }

    /// Runs one forward pass, if there is work, and returns the jobs that it finished.
    pub fn step(&mut self) -> Result<Vec<(JobId, JobOutput)>> {
        let finished = self.scheduler.step(&self.model, &mut self.grammars)?;
        // It also gets a turn whenever another model on its device has work, even between two minibatches.
        self.is_on_policy |= !finished.is_empty();
        Ok(finished)
    }

    /// `sampled` is the summed entropy of the tokens that this rank has sampled for it, and their number.
    pub fn learn(&mut self, update: &Update, sampled: [f64; 2]) -> Result<Metrics> {
        self.scheduler.reset_prefix_cache();
        let is_on_policy = take(&mut self.is_on_policy);
        let trainer = self.trainer.as_mut().context("the model is frozen")?;
        if self.model.device.is_cuda() && !trainer.ranks.is_single_process() {
            // NCCL allocates for itself, and can't have what libtorch keeps of the KV cache that was just dropped.
            cuda::empty_cache()?;
        }
        // Under `lag` the activation cache is of a later step's outputs, so there is no use in keeping one.
        let activation_cache = &mut self.scheduler.activation_cache;
        if update.is_stale {
            *activation_cache = ActivationCache::default();
        }
        let mut rollout =
            RolloutState { model: &self.model, grammars: &mut self.grammars, activation_cache, is_on_policy };
        let mut metrics = trainer.learn(&mut rollout, update)?;
        activation_cache.clear();
        let preemptions = take(&mut self.scheduler.preemptions) as f64;
        let [entropy, tokens, preemptions] = trainer.ranks.all_reduce_sum([sampled[0], sampled[1], preemptions])?;
        if preemptions > 0.0 {
            metrics.total("preemptions", preemptions);
        }
        metrics.share("entropy", entropy, tokens);
        Ok(metrics)
    }

    /// Every rank must call it. Returns the files that this one has hashed.
    pub fn save(&self, folder: &Path) -> Result<Digests> {
        let Trainer { optimiser, ranks, .. } = self.trainer.as_ref().context("the model is frozen")?;
        // peft reads adapters from one file only.
        let max_files = if self.files.source.lora.is_some() { 1 } else { ranks.world_size };
        let layout = CheckpointLayout::new(&self.model, ranks, max_files);
        let (model, name) = (folder.join(MODEL_FOLDER), self.files.trained_name());
        let written = optimiser.save(&layout, ranks, &model.join(name), &folder.join(OPTIMISER_FOLDER))?;
        if ranks.rank == 0 {
            self.files.write_all_but_weights(&model)?;
        }
        Ok(written)
    }
}
