//! What stands behind a model actor.

use std::{path::Path, rc::Rc, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;

use crate::{
    model::{Digests, Footprint, Gpus},
    types::{ChatMessage, Declared, Draw, Failure, Form, Metrics, Request, Sample, Sampling, Tokens, Update, Verdict},
};

/// The options of a `[models.NAME]` table. Checking a scenario builds one, but loads nothing.
#[async_trait(?Send)]
pub trait PolicySpec {
    /// Which of its options are paths, secrets, or free to change when a run resumes.
    fn declared() -> Declared
    where
        Self: Sized,
    {
        &[]
    }

    /// What is wrong with its options.
    fn problems(&self) -> Vec<String> {
        Vec::new()
    }

    /// What the model is called outside the scenario, for its spans.
    fn model_name(&self) -> Option<&str> {
        None
    }

    /// Whether its calls may cost money that it can't count, which `run.max_cost` refuses.
    fn lacks_price(&self) -> bool {
        false
    }

    /// A served model is loaded before the others, so that a wrong address is soon known.
    fn is_served(&self) -> bool {
        false
    }

    fn can_be_trained(&self) -> bool {
        !self.is_served()
    }

    /// Why it can't do what a node would ask of it.
    fn objections(&self, _demand: Demand) -> Vec<String> {
        Vec::new()
    }

    /// Whether its `learn` and `save` work together with those of the same model on other ranks.
    fn trains_across_ranks(&self) -> bool {
        false
    }

    /// A run whose models are all simulated has a virtual clock.
    fn is_simulated(&self) -> bool {
        false
    }

    /// Fails if what can be had of the model, short of its weights, shows that it wouldn't load. Returns what it couldn't
    /// check, and why.
    async fn inspect(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// What it would take in memory, found without loading it. Absent if that is too little to count.
    async fn footprint(&self, _load: Load<'_>) -> Result<Option<Footprint>> {
        Ok(None)
    }

    /// The sizes that it would choose in `load.budget`, each under the name of the option that sets it.
    async fn sizes(&self, _load: Load<'_>) -> Result<Vec<(&'static str, usize)>> {
        Ok(Vec::new())
    }

    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>>;
}

/// How a node draws its samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub sampling: Sampling,
    pub has_grammar: bool,
    /// Whether a learner needs this model's log-probabilities of them, at that temperature and under that grammar.
    pub is_scored: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load<'a> {
    /// Whether a learner names this model.
    pub trainable: bool,
    /// Whether that learner has a `max_grad_norm`.
    pub clips_gradient: bool,
    /// Whether a learner measures its KL divergence from this model.
    pub is_reference: bool,
    /// A folder that [`Policy::save`] wrote, to go on from.
    pub checkpoint: Option<&'a Path>,
    /// What [`Policy::revision`] gave when the run began.
    pub revision: Option<&'a str>,
    /// Whether its samples must carry the log-probabilities that its trainer finds, which rounding sets apart from its sampler's.
    pub rescores: bool,
    /// Asks again what an earlier run has asked, so that time and cost are those of a first run.
    pub afresh: bool,
    /// The model's own settings.
    pub sampling: Sampling,
    /// The most tokens that the scenario leads one to expect in a prompt and its output together.
    pub longest: usize,
    /// Given only to plan memory, and never to load.
    pub gpus: Option<Gpus>,
    /// Its working memory in bytes, if it gave a [`Footprint`].
    pub budget: Option<usize>,
}

/// Calls from every role and episode are in flight at once, on one thread, so that a policy can batch them.
#[async_trait(?Send)]
pub trait Policy {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure>;

    /// Gives a verdict in the form asked for, at `sampling`'s temperature, or skips with [`Skip::UNREADABLE_VERDICT`](crate::types::Skip).
    async fn decide(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure>;

    /// A verdict for each of the questions that a firing asks together.
    async fn decide_all(
        &self,
        requests: &[Request],
        form: &Form,
        sampling: &Sampling,
    ) -> Vec<Result<Verdict, Failure>> {
        futures::future::join_all(requests.iter().map(|request| self.decide(request, form, sampling))).await
    }

    /// The log-probability of each output token, at the temperature and under the grammar that it was drawn with.
    async fn log_probs(&self, _request: &Request, _samples: &[Arc<Tokens>]) -> Result<Vec<Vec<f32>>, Failure> {
        Err(anyhow!("this type of model gives no log-probabilities").into())
    }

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

    /// What a checkpoint calls: [`Self::save`], which also returns the files that this rank wrote as
    /// [`HashedFile`](super::HashedFile)s. Rank 0 reads any others back to hash them.
    async fn save_hashed(&self, folder: &Path) -> Result<Digests> {
        self.save(folder).await.map(|()| Digests::new())
    }

    /// Which version of a published model it loaded. The run records this, and asks for the same when it resumes.
    fn revision(&self) -> Option<&str> {
        None
    }

    fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        None
    }
}

/// Lets a role fit its prompt to a model.
pub trait Tokenizer {
    /// The tokens that the model would be prompted with.
    fn prompt(&self, messages: &[ChatMessage], thinking: Option<bool>) -> Result<Vec<u32>>;

    /// The same for an output under a grammar, which begins at once, with no thinking before it.
    fn direct_prompt(&self, messages: &[ChatMessage]) -> Result<Vec<u32>> {
        self.prompt(messages, Some(false))
    }

    /// The tokens that this draw is sampled after.
    fn prompt_of(&self, messages: &[ChatMessage], draw: &Draw) -> Result<Vec<u32>> {
        if draw.grammar.is_some() {
            self.direct_prompt(messages)
        } else {
            self.prompt(messages, draw.sampling.thinking)
        }
    }

    /// A prompt, and the output that would be `completion` with its end. By default that is what the turn adds to
    /// the prompt, which is right only where there is no chat template.
    fn example(&self, messages: &[ChatMessage], completion: &str, thinking: Option<bool>) -> Result<[Vec<u32>; 2]> {
        let prompt = self.prompt(messages, thinking)?;
        let whole = self.prompt(&[messages, &[ChatMessage::new("assistant", completion)]].concat(), thinking)?;
        let output = whole.strip_prefix(&*prompt).context("this type of model can't encode a completion")?.to_vec();
        Ok([prompt, output])
    }

    /// [`Self::example`] for a model that is offered these tools. Calls in `completion` are JSON in `<tool_call>`.
    fn example_with_tools(
        &self,
        messages: &[ChatMessage],
        tools: &[serde_json::Value],
        completion: &str,
        thinking: Option<bool>,
    ) -> Result<[Vec<u32>; 2]> {
        ensure!(tools.is_empty(), "this type of model can't be shown tools");
        self.example(messages, completion, thinking)
    }

    /// Equal for two models if each id is the same token in both.
    fn vocabulary(&self) -> Option<u64> {
        None
    }

    /// The byte offset at which each token of `text` ends.
    fn token_ends(&self, text: &str) -> Result<Vec<usize>>;

    /// The most tokens that a prompt and its output may have together.
    fn context_length(&self) -> usize;
}
