//! One model on its compute thread: its weights, its inference and, if a learner names it, its trainer.

use std::{
    mem::take,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use rubrium_actors::{Metrics, Update, checkpoint::Digests};

use super::{
    binding::cuda,
    chat::Chat,
    grammar::Grammars,
    infer::{Done, Inference, Ticket},
    memory::Limits,
    model::{Compute, ModelFiles, Trained, Transformer},
    ranks::Ranks,
    trail::Trail,
    train::{AdamW, Layout, Sampler, Trainer},
};

pub const MODEL_FOLDER: &str = "model";
const OPTIMISER_FOLDER: &str = "optimiser";

pub struct Setup {
    pub files: ModelFiles,
    pub chat: Arc<Chat>,
    pub compute: Compute,
    pub limits: Limits,
    /// Those that it is trained with. Absent for a frozen model.
    pub ranks: Option<Arc<Ranks>>,
    pub checkpoint: Option<PathBuf>,
}

pub struct Engine {
    pub model: Transformer,
    pub inference: Inference,
    pub trainer: Option<Trainer>,
    pub grammars: Grammars,
    files: ModelFiles,
    /// Whether the weights are still those that last sampled.
    is_on_policy: bool,
}

impl Engine {
    pub fn load(setup: Setup) -> Result<Self> {
        let Setup { files, chat, compute, limits, ranks, checkpoint } = setup;
        ranks.iter().try_for_each(|ranks| ranks.connect(compute.device))?;
        let grammars = Grammars::new(chat.clone(), files.source.config.vocabulary as usize);
        let model = Transformer::load(&files, compute, Trained::of(ranks.is_some(), files.source.lora))?;
        let saved = checkpoint.map(|folder| folder.join(OPTIMISER_FOLDER));
        let trainer = |ranks: Arc<Ranks>| -> Result<Trainer> {
            let optimiser = AdamW::new(&model, &ranks, files.open_trained()?.as_ref(), saved.as_deref())?;
            Ok(Trainer { optimiser, ranks, limits })
        };
        let (trainer, inference) = (ranks.map(trainer).transpose()?, Inference::new(chat, compute.device, limits));
        Ok(Self { model, inference, trainer, grammars, files, is_on_policy: true })
    }

    /// Runs one forward pass, if there is work, and returns the jobs that it finished.
    pub fn advance(&mut self) -> Result<Vec<(Ticket, Done)>> {
        let finished = self.inference.advance(&self.model, &mut self.grammars)?;
        // It also gets a turn whenever another model on its device has work, even between two minibatches.
        self.is_on_policy |= !finished.is_empty();
        Ok(finished)
    }

    /// `sampled` is the summed entropy of the tokens that this rank has sampled for it, and their number.
    pub fn learn(&mut self, update: &Update, sampled: [f64; 2]) -> Result<Metrics> {
        self.inference.forget();
        let is_on_policy = take(&mut self.is_on_policy);
        let trainer = self.trainer.as_mut().context("the model is frozen")?;
        if self.model.device.is_cuda() && !trainer.ranks.is_alone() {
            // NCCL allocates for itself, and can't have what libtorch keeps of the cache that was just dropped.
            cuda::empty_cache()?;
        }
        // Under `lag` the trail is of a later step's outputs, so there is no use in keeping one.
        let trail = &mut self.inference.trail;
        if update.is_stale {
            *trail = Trail::default();
        }
        let mut sampler = Sampler { model: &self.model, grammars: &mut self.grammars, trail, is_on_policy };
        let mut metrics = trainer.learn(&mut sampler, update)?;
        trail.clear();
        let preemptions = take(&mut self.inference.preemptions) as f64;
        let [entropy, tokens, preemptions] = trainer.ranks.sums([sampled[0], sampled[1], preemptions])?;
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
        let layout = Layout::new(&self.model, ranks, if self.files.source.lora.is_some() { 1 } else { ranks.size });
        let (model, name) = (folder.join(MODEL_FOLDER), self.files.trained_name());
        let written = optimiser.save(&layout, ranks, &model.join(name), &folder.join(OPTIMISER_FOLDER))?;
        if ranks.rank == 0 {
            self.files.write_all_but_weights(&model)?;
        }
        Ok(written)
    }
}
