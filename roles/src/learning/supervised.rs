use std::{num::NonZeroUsize, sync::Arc};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Declared, Effect, Failure, Firing, Kind, Loss, Outputs, Ports, Prompt, Purpose, Role, Sampling, Task, Template,
    Tokens,
};

use super::optimiser::trainer;
use crate::tools::Toolbox;

trainer! {
    /// Supervised fine-tuning (SFT): cross-entropy on each task's completion.
    pub struct Supervised {
        learning_rate = 1e-5,
        /// Replaces the task's last turn.
        prompt: Option<Template> = None,
        system: Option<Template> = None,
        /// The chat template's `enable_thinking`.
        thinking: Option<bool> = None,
        /// The most tokens in a prompt and its completion together.
        max_length: Option<NonZeroUsize> = None,
        /// Those that the prompt offers, as a reasoner's would. None is called.
        tools: Toolbox = Toolbox::default(),
    }
}

#[async_trait(?Send)]
impl Role for Supervised {
    fn declared() -> Declared {
        Toolbox::DECLARED
    }

    fn ports(&self) -> Ports {
        self.training(Ports::prompting(Some(&self.model)).showing(self.prompt.iter().chain(&self.system)))
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let templates = self.prompt.iter().chain(&self.system);
        let unknown = templates.flat_map(|template| template.unknown_variables(&[]));
        unknown.chain(self.tools.problems()).chain(self.optimiser_problems()).collect()
    }

    fn prepare(&self, _: &[&String]) -> Result<()> {
        self.tools.prepare()
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        let completion = task.completion.as_deref().unwrap_or_default();
        ensure!(!completion.trim().is_empty(), "the task has no completion to learn from");
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        if !self.has_turn(firing)? {
            return Ok(Vec::new());
        }
        let tokenizer = firing.tokenizer().context("this type of model has no tokenizer to encode a completion")?;
        let prompt = Prompt { system: self.system.clone(), user: self.prompt.clone(), ..Prompt::default() };
        let messages = firing.request(Purpose::Answer, &prompt).messages()?;
        let completion = firing.episode.task.completion.as_deref().context("the task has no completion")?;
        let thinking = firing.sampling(Sampling { thinking: self.thinking, ..Sampling::default() })?.thinking;
        let [prompt, output] =
            tokenizer.example_with_tools(&messages, &self.tools.schemas().await?, completion, thinking)?;

        // Never cut: the model would learn to run on, or to stop short.
        let limit = tokenizer.context_length().min(self.max_length.map_or(usize::MAX, usize::from));
        let length = prompt.len() + output.len();
        if length > limit {
            let detail = format!("the prompt and its completion have {length} tokens, and the limit is {limit}");
            return Err(Failure::skip("example_too_long", detail));
        }
        firing.metrics().total("prompt_tokens", prompt.len() as f64);
        firing.metrics().total("tokens", output.len() as f64);
        let mut batch = self.batch(&firing.episode, Loss::CrossEntropy);
        batch.groups.push(vec![(Arc::new(Tokens::given(prompt.into(), output)), 1.0)]);
        firing.stage(Effect::Learn { batch, advantages: IndexMap::new() });
        Ok(Vec::new())
    }
}
