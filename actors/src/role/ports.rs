//! What a role declares about itself, so that a scenario can be checked without starting anything.

use crate::types::{Kind, Sampling, Template};

#[derive(Clone, Debug, Default)]
pub struct Ports {
    pub inputs: Vec<(&'static str, Input)>,
    /// Stands for any number of further inputs, under names that the scenario chooses.
    pub other_inputs: Option<Input>,
    /// Those of them that its templates read, which may be of any kind.
    pub shown: Vec<String>,
    /// Those of which each of its samples is shown its own entry. They must line up.
    pub paired: Vec<String>,
    pub outputs: Vec<(&'static str, Kind, Index)>,
    /// The model that it asks.
    pub model: Option<String>,
    /// Others that it may ask, by naming them in a request.
    pub more_models: Vec<String>,
    /// Outputs of samples that one of those writes.
    pub written_by: Vec<(&'static str, String)>,
    /// Whether its bare name stands for its first output wherever that fits.
    pub has_main_output: bool,
    /// The most model calls that may come before the last of a conversation.
    pub earlier_turns: usize,
    /// Whether it asks its models for verdicts alone. A model that no node has write gives them at its own temperature.
    pub judges: bool,
    /// Its own settings, which go over its models'. The memory plan allows for the lengths in them.
    pub sampling: Sampling,
    /// Whether its own model's samples follow a grammar.
    pub has_grammar: bool,
    /// How many samples it sends in a step's episode, if it knows.
    pub draws: Option<usize>,
    /// What its formulas read that is in no input: `progress`, `task.FIELD`, or `task` for all of the row. An
    /// episode's record keeps these.
    pub reads: Vec<String>,
    /// Whether it samples answers, which on held-out tasks take the settings of `[eval]`.
    pub answers: bool,
    /// Whether it leaves some samples without a reward on purpose.
    pub filters: bool,
    /// The model that it trains.
    pub trains: Option<String>,
    /// Whether its loss takes log-probabilities at the temperature and under the grammar that a sample was drawn with.
    pub scores_as_drawn: bool,
    pub clips_gradient: bool,
    /// Whether it clips so narrowly that rounding between that model's sampler and its trainer would count.
    pub clips_narrowly: bool,
    /// Whether it may take several optimiser steps in one of the run's.
    pub has_minibatches: bool,
    pub store: Option<String>,
    /// The file that it writes, in the run's `data` folder.
    pub writes: Option<String>,
    /// Whether its output is the task's own criteria, which the nodes that it feeds can then check before the run.
    pub sends_task_rubric: bool,
    /// Whether its samples come with no count of their tokens.
    pub lacks_tokens: bool,
    /// The inputs whose samples must have one.
    pub reads_tokens: Vec<String>,
    /// Whether it has an effect of its own. Nodes that feed no sink are pruned.
    pub sink: bool,
}

#[derive(Clone, Debug)]
pub struct Input {
    pub kinds: Vec<Kind>,
    pub optional: bool,
    /// All aligned inputs of a node must have one entry for each sample of the same node.
    pub aligned: bool,
    /// It takes one rubric for the episode, not one for each sample.
    pub single: bool,
    /// Wired to a nested node, it takes all the tasks' values at once. Any other input makes its own node nested.
    pub gathers: bool,
}

/// Whose samples an output has an entry for.
#[derive(Clone, Copy, Debug)]
pub enum Index {
    /// Nobody's: it is one value for the episode.
    Single,
    /// This node's own.
    Own,
    /// This node's own, one for each entry of its paired inputs.
    Paired,
    /// This node's own, in several groups: a judge's replies, which are not the samples that it judged.
    Replies,
    /// The same as this input.
    Like(&'static str),
    /// Verdicts: indexed like the rubrics, and judged on the answers.
    Crossed { rubrics: &'static str, answers: &'static str },
    /// Some of this input's verdicts, which so no longer line up with any samples.
    SomeOf(&'static str),
    /// The answers that this input's verdicts were judged on.
    AnswersOf(&'static str),
}

impl Ports {
    pub fn input(mut self, name: &'static str, input: impl Into<Input>) -> Self {
        self.inputs.push((name, input.into()));
        self
    }

    pub fn other_inputs(self, input: impl Into<Input>) -> Self {
        Self { other_inputs: Some(input.into()), ..self }
    }

    pub fn output(mut self, name: &'static str, kind: Kind, index: Index) -> Self {
        self.outputs.push((name, kind, index));
        self
    }

    /// For a role that prompts a model. Any JSON wired to it reaches its templates as `inputs.NAME`.
    pub fn prompting(model: Option<&String>) -> Self {
        Self { model: model.cloned(), ..Self::default() }.other_inputs(Input::from(Kind::Json).optional())
    }

    /// Lets any kind of value be wired to each `inputs.NAME` of these templates.
    pub fn showing<'a>(self, templates: impl IntoIterator<Item = &'a Template>) -> Self {
        Self { shown: templates.into_iter().flat_map(Template::inputs).collect(), ..self }
    }

    /// Every model that it asks.
    pub fn models(&self) -> impl Iterator<Item = &String> {
        self.model.iter().chain(&self.more_models)
    }

    /// The model whose samples this output has.
    pub(crate) fn writer(&self, output: usize) -> Option<&String> {
        let named = self.written_by.iter().find(|(port, _)| *port == self.outputs[output].0);
        named.map(|(_, model)| model).or(self.model.as_ref())
    }

    pub(crate) fn find_input(&self, name: &str) -> Option<Input> {
        use Kind::*;
        let named = self.inputs.iter().find(|(known, _)| *known == name).map(|(_, input)| input.clone());
        let is_in = |names: &[String]| names.iter().any(|known| known == name);
        let shown = || Input {
            aligned: is_in(&self.paired),
            ..Input::any_of(&[Samples, Rubrics, Verdicts, Scores, Rewards, Json, Tasks])
        };
        named.or_else(|| is_in(&self.shown).then(shown)).or_else(|| self.other_inputs.clone())
    }
}

impl Input {
    pub fn any_of(kinds: &[Kind]) -> Self {
        Self { kinds: kinds.to_vec(), optional: false, aligned: false, single: false, gathers: false }
    }

    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    pub fn aligned(self) -> Self {
        Self { aligned: true, ..self }
    }

    pub fn gathering(self) -> Self {
        Self { gathers: true, ..self }
    }

    pub fn single(self) -> Self {
        Self { single: true, ..self }
    }
}

impl From<Kind> for Input {
    fn from(kind: Kind) -> Self {
        Self::any_of(&[kind])
    }
}
