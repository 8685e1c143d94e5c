//! One model on its compute thread: its weights, its inference and, if a learner names it, its trainer.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use rubrium_actors::{Metrics, Update};
use tch::{Device, Kind};

use super::{
    chat::Chat,
    grammar::Grammars,
    infer::{Done, Inference, Ticket},
    model::{Config, ModelFiles, Transformer, WeightFiles},
    train::Trainer,
};

pub const MODEL_FOLDER: &str = "model";
const OPTIMISER_FOLDER: &str = "optimiser";

pub struct Setup {
    pub files: ModelFiles,
    pub config: Config,
    pub chat: Arc<Chat>,
    pub device: Device,
    pub kind: Kind,
    pub cache_tokens: usize,
    pub pass_tokens: usize,
    pub trainable: bool,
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
        let Setup { files, config, chat, device, kind, cache_tokens, pass_tokens, trainable, checkpoint } = setup;
        let weights = WeightFiles::open(&files.shards)?;
        let grammars = Grammars::new(chat.clone(), config.vocabulary as usize);
        let model = Transformer::load(config, &weights, kind, device)?;
        let optimiser = checkpoint.map(|folder| folder.join(OPTIMISER_FOLDER));
        let trainer =
            trainable.then(|| Trainer::new(&model, &weights, optimiser.as_deref(), pass_tokens)).transpose()?;
        let inference = Inference::new(chat, cache_tokens, pass_tokens);
        Ok(Self { model, inference, trainer, grammars, files, is_on_policy: true })
    }

    /// Runs one forward pass, if there is work, and returns the jobs that it finished.
    pub fn advance(&mut self) -> Result<Vec<(Ticket, Done)>> {
        self.is_on_policy = true;
        self.inference.advance(&self.model, &mut self.grammars)
    }

    pub fn learn(&mut self, update: &Update) -> Result<Metrics> {
        self.inference.forget();
        let is_on_policy = std::mem::take(&mut self.is_on_policy);
        self.trainer.as_mut().context("the model is frozen")?.learn(
            &self.model,
            &mut self.grammars,
            update,
            is_on_policy,
        )
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let trainer = self.trainer.as_ref().context("the model is frozen")?;
        let weights = self.files.write_all_but_weights(&folder.join(MODEL_FOLDER))?;
        trainer.optimiser.save(&self.model, &weights, &folder.join(OPTIMISER_FOLDER))
    }
}
