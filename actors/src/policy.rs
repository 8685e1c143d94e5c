//! What stands behind a model actor.

use std::{path::Path, rc::Rc};

use anyhow::{Result, bail};
use async_trait::async_trait;

use crate::{ChatMessage, Draw, Failure, Metrics, Request, Sample, Sampling, Update};

/// The options of a `[models.NAME]` table. Checking a scenario builds one, but loads nothing.
#[async_trait(?Send)]
pub trait PolicySpec {
    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load<'a> {
    /// Whether a learner names this model.
    pub trainable: bool,
    /// A folder that [`Policy::save`] wrote, to go on from.
    pub checkpoint: Option<&'a Path>,
}

#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    pub yes: bool,
    pub prompt_tokens: usize,
}

/// Calls from every role and episode are in flight at once, on one thread, so that a policy can batch them.
#[async_trait(?Send)]
pub trait Policy {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure>;

    /// Answers a yes-or-no question.
    async fn decide(&self, request: &Request, sampling: &Sampling) -> Result<Verdict, Failure>;

    /// Takes one optimiser step.
    async fn learn(&self, _update: Update) -> Result<Metrics> {
        bail!("this type of model can't be trained")
    }

    /// Called between steps. What the policy has cached must not affect its results after this.
    async fn forget(&self) -> Result<()> {
        Ok(())
    }

    /// Writes all that training has changed. Whatever goes in `folder/model` is the model that users get.
    async fn save(&self, _folder: &Path) -> Result<()> {
        Ok(())
    }

    fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        None
    }
}

/// Lets a role fit its prompt to a model.
pub trait Tokenizer {
    /// The tokens that the model would be prompted with.
    fn prompt(&self, messages: &[ChatMessage], thinking: Option<bool>) -> Result<Vec<u32>>;

    /// The byte offset at which each token of `text` ends.
    fn token_ends(&self, text: &str) -> Result<Vec<usize>>;

    /// The most tokens that a prompt and its output may have together.
    fn context_length(&self) -> usize;
}
