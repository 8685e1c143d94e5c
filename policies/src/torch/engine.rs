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
    model::{Config, ModelFiles, Transformer, WEIGHTS, WeightFiles},
    ranks::Ranks,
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
    pub recompute: Option<bool>,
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
        let Setup { files, config, chat, device, kind, cache_tokens, pass_tokens, recompute, ranks, checkpoint } =
            setup;
        let weights = WeightFiles::open(&files.shards)?;
        let grammars = Grammars::new(chat.clone(), config.vocabulary as usize);
        let model = Transformer::load(config, &weights, kind, device)?;
        let optimiser = checkpoint.map(|folder| folder.join(OPTIMISER_FOLDER));
        let trainer = ranks
            .map(|ranks| Trainer::new(&model, ranks, &weights, optimiser.as_deref(), pass_tokens, recompute))
            .transpose()?;
        let inference = Inference::new(chat, cache_tokens, pass_tokens);
        Ok(Self { model, inference, trainer, grammars, files, is_on_policy: true })
    }

    /// Runs one forward pass, if there is work, and returns the jobs that it finished.
    pub fn advance(&mut self) -> Result<Vec<(Ticket, Done)>> {
        self.is_on_policy = true;
        self.inference.advance(&self.model, &mut self.grammars)
    }

    /// `sampled` is the summed entropy of the tokens that this rank has sampled for it, and their number.
    pub fn learn(&mut self, update: &Update, sampled: [f64; 2]) -> Result<Metrics> {
        self.inference.forget();
        let is_on_policy = std::mem::take(&mut self.is_on_policy);
        let trainer = self.trainer.as_mut().context("the model is frozen")?;
        let mut metrics = trainer.learn(&self.model, &mut self.grammars, update, is_on_policy)?;
        let [entropy, tokens] = trainer.ranks.sums(sampled)?;
        metrics.share("entropy", entropy, tokens);
        Ok(metrics)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let Trainer { optimiser, ranks, .. } = self.trainer.as_ref().context("the model is frozen")?;
        let model = folder.join(MODEL_FOLDER);
        if ranks.rank == 0 {
            self.files.write_all_but_weights(&model)?;
        }
        optimiser.save(&self.model, ranks, &model.join(WEIGHTS), &folder.join(OPTIMISER_FOLDER))
    }
}
