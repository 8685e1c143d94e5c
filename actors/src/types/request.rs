//! What a role asks of a model. A request says what it is for, and becomes text only if the policy needs text.

use std::{
    collections::BTreeSet,
    num::NonZeroUsize,
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
use minijinja::value::{Serde, Value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::types::{ChatMessage, Conversation, Criterion, Episode, Form, Meter, Template, Usage};

/// Its fields are also the variables of the role's template.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "purpose", rename_all = "snake_case")]
pub enum Purpose {
    Answer,
    Propose {
        answers: Vec<String>,
        base: Vec<Criterion>,
        history: Vec<Criterion>,
    },
    Verify {
        criterion: Criterion,
        against: Vec<Criterion>,
        earlier: Vec<Criterion>,
    },
    Judge {
        answer: Arc<str>,
        criterion: Arc<Criterion>,
    },
    /// Several criteria in one call: for a verdict on each, or for one rating on them all.
    JudgeAll {
        answer: Arc<str>,
        criteria: Arc<[Criterion]>,
    },
    /// A whole group in one call: for a rating of each answer, or for the best of them.
    JudgeGroup {
        answers: Vec<Arc<str>>,
        criteria: Arc<[Criterion]>,
    },
    /// For a new task.
    Pose,
    /// Any other question, which the prompt's variables fill in.
    Ask,
    /// A conversation that is sent as it is, in place of the task's.
    Chat {
        messages: Vec<ChatMessage>,
    },
}

impl Purpose {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Answer => "answer",
            Self::Propose { .. } => "propose",
            Self::Verify { .. } => "verify",
            Self::Judge { .. } | Self::JudgeAll { .. } | Self::JudgeGroup { .. } => "judge",
            Self::Pose => "pose",
            Self::Ask => "ask",
            Self::Chat { .. } => "chat",
        }
    }
}

/// How a role words its requests.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// Replaces the task's system message.
    pub system: Option<Template>,
    /// Replaces the task's last turn in a request for an answer, and the whole conversation in any other.
    pub user: Option<Template>,
    /// More variables for both.
    pub variables: Arc<Map<String, Json>>,
    /// Few-shot examples: the turns that come before `user`'s.
    pub examples: Arc<[ChatMessage]>,
}

impl Prompt {
    /// `variables` is an object.
    pub fn new(user: &Template, variables: Json) -> Self {
        Self {
            user: Some(user.clone()),
            variables: Map::deserialize(variables).unwrap_or_default().into(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub episode: Arc<Episode>,
    pub node: Arc<str>,
    /// Numbers the requests of one firing.
    pub call: u32,
    pub purpose: Purpose,
    pub prompt: Prompt,
    /// What its templates are shown of the node's inputs.
    pub inputs: Vec<(String, Arc<Json>)>,
    /// The form that a judge's reply should have, where that is sampled freely.
    pub form: Option<Form>,
    /// Another of the models that the node's ports name, to ask in place of its own.
    pub model: Option<Arc<str>>,
    pub meter: Meter,
    /// Present where the answer is one turn of several. It stands in for the task's messages and the prompt.
    pub conversation: Option<Conversation>,
}

impl Request {
    /// For an answer to the episode's task as it stands.
    pub fn for_answer(episode: Episode, node: &str) -> Self {
        Self {
            episode: episode.into(),
            node: node.into(),
            call: 0,
            purpose: Purpose::Answer,
            prompt: Prompt::default(),
            inputs: Vec::new(),
            form: None,
            model: None,
            meter: Meter::default(),
            conversation: None,
        }
    }

    /// Counts toward the node's metrics and the run's budget. A policy tells of every call, even one that failed.
    pub fn spend(&self, usage: Usage) {
        *self.meter.lock() += usage;
        *self.episode.budget.meter.lock() += usage;
    }

    /// Sorts requests the same way in every run, however they happened to arrive.
    pub fn order(&self) -> ((u64, usize, Option<usize>), Arc<str>, u32) {
        ((self.episode.step, self.episode.slot, self.episode.nested), self.node.clone(), self.call)
    }

    pub fn seed(&self) -> u64 {
        self.episode.seed(&self.node, self.call)
    }

    pub fn messages(&self) -> Result<Vec<ChatMessage>> {
        if let (Purpose::Chat { messages }, _) | (_, Some(Conversation { messages, .. })) =
            (&self.purpose, &self.conversation)
        {
            return Ok(messages.clone());
        }
        let mut messages = self.episode.task.messages.clone();
        let context = self.context()?;
        if let Some(user) = &self.prompt.user {
            messages.truncate(if matches!(self.purpose, Purpose::Answer) { messages.len() - 1 } else { 0 });
            messages.extend_from_slice(&self.prompt.examples);
            messages.push(ChatMessage::new("user", user.render(&context)?));
        }
        if let Some(system) = &self.prompt.system {
            messages.retain(|message| message.role != "system");
            messages.insert(0, ChatMessage::new("system", system.render(&context)?));
        }
        Ok(messages)
    }

    /// Those that the model may call.
    pub fn tools(&self) -> &[Json] {
        self.conversation.as_ref().map_or(&[], |conversation| &conversation.tools)
    }

    fn context(&self) -> Result<Value> {
        let Episode { task, step, progress, .. } = &*self.episode;
        let inputs: Map<_, _> = self.inputs.iter().map(|(port, json)| (port.clone(), Json::clone(json))).collect();
        let mut context = Map::clone(&self.prompt.variables);
        context.extend(Map::deserialize(serde_json::to_value(&self.purpose)?)?);
        context.extend(Map::deserialize(serde_json::json!({
            "task": task.fields, "question": task.question(), "messages": task.messages,
            "completion": task.completion, "ground_truth": task.ground_truth,
            "step": step, "progress": progress, "inputs": inputs,
        }))?);
        Ok(Value::from(Serde(context)))
    }
}

/// Sampling settings. Those left out fall to the next table down: `[eval]`, then the node, then the model.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    /// 0 is no limit.
    pub top_k: Option<usize>,
    pub max_tokens: Option<NonZeroUsize>,
    pub max_prompt_tokens: Option<NonZeroUsize>,
    pub ignore_eos: Option<bool>,
    /// The chat template's `enable_thinking`.
    pub thinking: Option<bool>,
    pub stop: Option<StopStrings>,
}

/// Texts that end an output, which is cut before the first of them. Each list is kept once, so that settings stay `Copy`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct StopStrings(&'static [String]);

impl TryFrom<Vec<String>> for StopStrings {
    type Error = anyhow::Error;

    fn try_from(texts: Vec<String>) -> Result<Self> {
        static KNOWN: Mutex<BTreeSet<&[String]>> = Mutex::new(BTreeSet::new());
        let is_fit = texts.len() <= 16 && texts.iter().all(|text| (1..=256).contains(&text.len()));
        ensure!(is_fit, "takes at most 16 texts, of 1 to 256 bytes each");
        let mut known = KNOWN.lock().expect("nothing panics with the lock held");
        let texts = known.get(&texts[..]).copied().unwrap_or_else(|| texts.leak());
        known.insert(texts);
        Ok(Self(texts))
    }
}

impl Sampling {
    pub fn or(self, fallback: Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_p: self.top_p.or(fallback.top_p),
            top_k: self.top_k.or(fallback.top_k),
            max_tokens: self.max_tokens.or(fallback.max_tokens),
            max_prompt_tokens: self.max_prompt_tokens.or(fallback.max_prompt_tokens),
            ignore_eos: self.ignore_eos.or(fallback.ignore_eos),
            thinking: self.thinking.or(fallback.thinking),
            stop: self.stop.or(fallback.stop),
        }
    }

    pub fn stop_strings(&self) -> &'static [String] {
        self.stop.map_or(&[], |StopStrings(texts)| texts)
    }

    pub fn output_limit(&self) -> usize {
        self.max_tokens.map_or(1024, usize::from)
    }

    pub fn prompt_limit(&self) -> usize {
        self.max_prompt_tokens.map_or(usize::MAX, usize::from)
    }

    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if self.temperature.is_some_and(|temperature| temperature < 0.0) {
            problems.push("`sampling.temperature` can't be negative".into());
        }
        if self.top_p.is_some_and(|top_p| top_p <= 0.0 || top_p > 1.0) {
            problems.push("`sampling.top_p` must be above 0 and at most 1".into());
        }
        if self.output_limit() > 10_000_000 {
            problems.push("`sampling.max_tokens` can be at most ten million".into());
        }
        problems
    }
}

/// How many samples to draw for a request, and how.
#[derive(Clone, Debug)]
pub struct Draw {
    pub n: usize,
    pub sampling: Sampling,
    /// A Lark grammar, in llguidance's dialect, that the output must follow.
    pub grammar: Option<Arc<str>>,
}

impl Draw {
    const MOST: usize = 1024;

    /// What is wrong with asking for `n` samples.
    pub fn problem(n: usize) -> Option<String> {
        (!(1..=Self::MOST).contains(&n)).then(|| format!("`n` must be from 1 to {}", Self::MOST))
    }
}
