//! What a role sees when it fires, and the effects that it can stage.

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::Rc,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use indexmap::IndexMap;

use crate::{
    model::{Model, Tokenizer},
    telemetry::spans,
    types::{
        Criterion, Draw, Episode, Failure, Figure, Form, Meter, Metrics, NestedTask, PoolEdit, Prompt, Purpose,
        Question, Request, Rubric, Sample, Sampling, Shingles, Skip, Tokens, TrainingBatch, Value, Verdict, Verdicts,
    },
};

/// A lasting change, which the driver applies when the step commits, unless the episode was dropped.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Trains the model that the node's ports name. The advantages, by input, go to the episode's record.
    Learn { batch: TrainingBatch, advantages: IndexMap<String, Vec<f64>> },
    /// Asks for another task in this one's place. The episode's other effects still apply.
    Decline,
    /// Changes the task's pool in the store that the node's ports name.
    Edit(PoolEdit),
    /// Adds a task to the store that the node's ports name.
    Bank(Question),
    /// Adds a line to the file that the node's ports name.
    Write(serde_json::Value),
    /// Adds to a figure of the evaluation, `NODE.NAME` or just `NODE`. It counts only in a held-out episode.
    Measure { name: Option<Arc<str>>, figure: Figure },
}

/// One node's work on one episode.
pub struct Firing {
    pub episode: Arc<Episode>,
    /// In the order that the scenario wires them.
    pub inputs: IndexMap<String, Value>,
    /// Whether a learner trains on this node's samples.
    pub is_trained: bool,
    /// Whether the scenario has steps, or only evaluates.
    pub has_steps: bool,
    pub(crate) node: Arc<str>,
    /// Those that its ports name, its own first.
    pub(crate) models: Rc<IndexMap<String, Model>>,
    /// What its templates see of its inputs.
    pub(crate) shown: Vec<(String, Arc<serde_json::Value>)>,
    pub(crate) meter: Meter,
    /// How many answers a held-out episode draws, unless the node is paired, and the settings that go over the node's.
    pub(crate) eval: Option<(Option<usize>, Sampling)>,
    pub(crate) calls: Cell<u32>,
    pub(crate) effects: RefCell<Vec<Effect>>,
    pub(crate) metrics: RefCell<Metrics>,
}

/// Checking has matched each port's kind, so a port gives `None` only if it is optional and not wired.
macro_rules! input {
    ($name:ident, $variant:ident, $type:ty) => {
        pub fn $name(&self, port: &str) -> Option<&Arc<$type>> {
            match self.inputs.get(port)? {
                Value::$variant(value) => Some(value),
                _ => None,
            }
        }
    };
}

impl Firing {
    input!(samples, Samples, [Sample]);
    input!(rubrics, Rubrics, [Rubric]);
    input!(verdicts, Verdicts, Verdicts);
    input!(scores, Scores, [f64]);
    input!(tasks, Tasks, [NestedTask]);

    /// The scores or the rewards on a port.
    pub fn numbers(&self, port: &str) -> Option<&[f64]> {
        self.inputs.get(port)?.numbers()
    }

    /// Makes the value that has nodes with `for_each` run on these tasks.
    pub fn nest(&self, tasks: Vec<Option<Question>>) -> Value {
        const NEAR: f64 = 0.5;
        let shingles =
            Vec::from_iter(tasks.iter().map(|task| Shingles::of(task.as_ref().map_or("", |task| &task.question))));
        let nested = |(n, task): (usize, Option<Question>)| {
            let episode = task.clone().map(|task| {
                let episode = self.episode.nest(&self.node, n, task);
                Arc::new(Episode { span: spans::nested_episode(&episode, &self.episode.span), ..episode })
            });
            let similar = shingles.iter().filter(|other| other.similarity(&shingles[n]) >= NEAR).count();
            NestedTask { task, similar: similar as f64 / shingles.len() as f64, episode }
        };
        Value::Tasks(tasks.into_iter().enumerate().map(nested).collect())
    }

    /// The criteria of all the rubrics on a port; none if it is not wired.
    pub fn criteria(&self, port: &str) -> Vec<Criterion> {
        self.rubrics(port)
            .iter()
            .flat_map(|rubrics| rubrics.iter())
            .flat_map(|rubric| rubric.criteria.clone())
            .collect()
    }

    pub fn stage(&self, effect: Effect) {
        self.effects.borrow_mut().push(effect);
    }

    pub fn measure(&self, name: &str, figure: Figure) {
        self.stage(Effect::Measure { name: Some(name.into()), figure });
    }

    /// Figures added here appear in the step's metrics as `NODE/NAME`.
    pub fn metrics(&self) -> RefMut<'_, Metrics> {
        self.metrics.borrow_mut()
    }

    pub fn request(&self, purpose: Purpose, prompt: &Prompt) -> Request {
        Request {
            episode: self.episode.clone(),
            node: self.node.clone(),
            call: self.calls.replace(self.calls.get() + 1),
            purpose,
            prompt: prompt.clone(),
            inputs: self.shown.clone(),
            form: None,
            model: None,
            meter: self.meter.clone(),
            conversation: None,
        }
    }

    /// The node's settings over its model's.
    pub fn sampling(&self, own: Sampling) -> Result<Sampling> {
        Ok(own.or(self.model(None)?.sampling))
    }

    pub fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        self.model(None).ok()?.tokenizer()
    }

    pub fn tokenizer_of(&self, model: &str) -> Option<&dyn Tokenizer> {
        self.model(Some(model)).ok()?.tokenizer()
    }

    pub async fn sample(&self, request: Request, mut draw: Draw) -> Result<Arc<[Sample]>, Failure> {
        let model = self.model(request.model.as_deref())?;
        let is_whole = request.conversation.is_none();
        draw.sampling = draw.sampling.or(model.sampling);
        if let (Some((_, sampling)), true, Purpose::Answer) = (self.eval, self.episode.held_out, &request.purpose) {
            // A conversation is one of the group already.
            draw.n = if is_whole { self.group_size(draw.n) } else { draw.n };
            draw.sampling = sampling.or(draw.sampling);
        }
        let samples = model.sample(request, draw).await?;
        if is_whole {
            self.count_endings(&samples);
        }
        Ok(samples.into())
    }

    /// How many answers to draw where a step would draw `n`.
    pub fn group_size(&self, n: usize) -> usize {
        self.eval.filter(|_| self.episode.held_out).and_then(|(n, _)| n).unwrap_or(n)
    }

    /// Adds to the shares of samples that were cut short. [`Self::sample`] does so for all but a conversation's turns.
    pub fn count_endings(&self, samples: &[Sample]) {
        self.metrics().mean("truncated_share", samples.iter().map(|sample| sample.truncated));
        let is_unanswered = |sample: &Sample| sample.truncated && sample.text.trim().is_empty();
        self.metrics().mean("unanswered_share", samples.iter().map(is_unanswered));
    }

    /// Asks one model several questions, whose replies all have one form. Each may fail on its own.
    pub async fn decide(&self, requests: Vec<Request>, form: &Form) -> Result<Vec<Result<Verdict, Skip>>, Failure> {
        let temperature = self.verdict_temperature(requests.first().and_then(|first| first.model.as_deref()));
        self.decide_at(requests, form, temperature.unwrap_or(0.0)).await
    }

    /// What the model's table sets, unless that is for its writing.
    pub fn verdict_temperature(&self, model: Option<&str>) -> Option<f64> {
        self.model(model).ok()?.verdict_temperature
    }

    /// [`Self::decide`], at a temperature of the role's choice.
    pub async fn decide_at(
        &self,
        requests: Vec<Request>,
        form: &Form,
        temperature: f64,
    ) -> Result<Vec<Result<Verdict, Skip>>, Failure> {
        let Some(first) = requests.first() else { return Ok(Vec::new()) };
        let verdicts = self.model(first.model.as_deref())?.decide(requests, form, temperature).await?;
        self.metrics().total("model_verdicts", verdicts.iter().flatten().count() as f64);
        Ok(verdicts)
    }

    /// How likely the request's model finds each token of these samples.
    pub async fn log_probs(&self, request: Request, samples: Vec<Arc<Tokens>>) -> Result<Vec<Vec<f32>>, Failure> {
        let lengths: Vec<usize> = samples.iter().map(|sample| sample.output.len()).collect();
        let log_probs = self.model(request.model.as_deref())?.log_probs(request, samples).await?;
        if !log_probs.iter().map(Vec::len).eq(lengths) {
            return Err(anyhow!("the model didn't give a log-probability for each token").into());
        }
        Ok(log_probs)
    }

    /// Fails unless a request may name this model.
    pub fn check_model(&self, name: Option<&str>) -> Result<()> {
        self.model(name).map(drop)
    }

    /// For the role's own random choices. No request has the same.
    pub fn seed(&self) -> u64 {
        self.episode.seed(&self.node, u32::MAX)
    }

    fn model(&self, name: Option<&str>) -> Result<&Model> {
        match name {
            Some(name) => self.models.get(name).with_context(|| format!("this node doesn't name the model `{name}`")),
            None => self.models.values().next().context("this node has no `model`"),
        }
    }
}
