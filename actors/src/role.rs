//! The trait that every node's behaviour implements, and what it sees when it fires.

use std::{
    cell::{Cell, RefCell, RefMut},
    sync::Arc,
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use indexmap::IndexMap;

use crate::{
    Criterion, Draw, Episode, Failure, Kind, Lesson, Metrics, PoolEdit, Ports, Prompt, Purpose, Request, Rubric,
    Sample, Sampling, Task, Tokenizer, Value, Verdicts, model::Model, scenario::Eval,
};

/// One value for each declared output, in their order.
pub type Outputs = Vec<Value>;

/// A role is deserialised from its node's options, and fires once per episode when all its inputs have come.
#[async_trait(?Send)]
pub trait Role {
    fn ports(&self) -> Ports;

    /// What is wrong with its options, given the kind of each wired input.
    fn problems(&self, _inputs: &IndexMap<String, Kind>) -> Vec<String> {
        Vec::new()
    }

    /// Objects to a task before the run starts.
    fn check_task(&self, _task: &Task) -> Result<()> {
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure>;
}

/// A lasting change, which the driver applies when the step commits, unless the episode was dropped.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Trains the model that the node's ports name. The advantages, by input, go to the episode's record.
    Learn { lesson: Lesson, advantages: IndexMap<String, Vec<f64>> },
    /// Asks for another task in this one's place. The episode's other effects still apply.
    Decline,
    /// Changes the task's pool in the store that the node's ports name.
    Edit(PoolEdit),
}

/// One node's work on one episode.
pub struct Firing {
    pub episode: Arc<Episode>,
    /// In the order that the scenario wires them.
    pub inputs: IndexMap<String, Value>,
    pub(crate) node: Arc<str>,
    pub(crate) model: Option<Model>,
    pub(crate) eval: Option<Arc<Eval>>,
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

    /// Figures added here appear in the step's metrics as `NODE/NAME`.
    pub fn metrics(&self) -> RefMut<'_, Metrics> {
        self.metrics.borrow_mut()
    }

    pub fn request(&self, purpose: Purpose, prompt: &Prompt) -> Request {
        let json = |(port, value): (&String, &Value)| match value {
            Value::Json(json) => Some((port.clone(), json.clone())),
            _ => None,
        };
        Request {
            episode: self.episode.clone(),
            node: self.node.clone(),
            call: self.calls.replace(self.calls.get() + 1),
            purpose,
            prompt: prompt.clone(),
            inputs: self.inputs.iter().filter_map(json).collect(),
        }
    }

    /// The node's settings over its model's.
    pub fn sampling(&self, own: Sampling) -> Result<Sampling> {
        Ok(own.or(self.model()?.sampling))
    }

    pub fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        self.model.as_ref()?.tokenizer()
    }

    pub async fn sample(&self, request: Request, mut draw: Draw) -> Result<Arc<[Sample]>, Failure> {
        draw.sampling = self.sampling(draw.sampling)?;
        if let (Some(eval), true, Purpose::Answer) = (&self.eval, self.episode.held_out, &request.purpose) {
            draw.n = eval.n.get();
            draw.sampling = eval.sampling.or(draw.sampling);
        }
        let samples = self.model()?.sample(request, draw).await?;
        let mut metrics = self.metrics();
        metrics.total("prompt_tokens", samples.first().map_or(0, |sample| sample.prompt_tokens) as f64);
        metrics.total("output_tokens", samples.iter().map(|sample| sample.length as f64).sum());
        metrics.mean("truncated_share", samples.iter().map(|sample| sample.truncated));
        Ok(samples.into())
    }

    /// Asks the node's model a yes-or-no question.
    pub async fn decide(&self, request: Request) -> Result<bool, Failure> {
        let verdict = self.model()?.decide(request).await?;
        let mut metrics = self.metrics();
        metrics.total("prompt_tokens", verdict.prompt_tokens as f64);
        metrics.total("model_verdicts", 1.0);
        Ok(verdict.yes)
    }

    fn model(&self) -> Result<&Model> {
        self.model.as_ref().context("this node has no `model`")
    }
}
