use std::{num::NonZeroUsize, sync::Arc};

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use futures::future::try_join_all;
use indexmap::IndexMap;
use rubrium_actors::{
    Declared, Draw, Failure, Firing, Index, Input, Kind, Outputs, Ports, Prompt, Purpose, Request, Role, Sample,
    Sampling, Task, Template, Value, broken,
};
use serde::Deserialize;
use tracing::{Instrument, info_span};

use super::{
    conversation::{MOST_TURNS, Rules, Talk, Voice},
    hints::Hints,
    speakers::{Name, Speaker},
};
use crate::tools::{Kit, Toolbox};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reasoner {
    model: String,
    n: Option<NonZeroUsize>,
    /// In place of `n`: it writes one sample for each entry of these inputs, whose prompt is shown that entry alone.
    #[serde(default)]
    paired: Vec<String>,
    #[serde(default)]
    sampling: Sampling,
    /// Replaces the task's last turn.
    prompt: Option<Template>,
    system: Option<Template>,
    grammar: Option<Arc<str>>,
    /// The answer is what stands between the tags of this name, and all before them is thinking.
    answer_tag: Option<String>,
    hints: Option<Hints>,
    #[serde(default)]
    tools: Toolbox,
    /// The most calls to tools in one conversation.
    max_calls: Option<usize>,
    /// They speak after it, in this order.
    #[serde(default)]
    speakers: IndexMap<Name, Speaker>,
    /// How many times anyone replies.
    turns: Option<usize>,
    /// What judges and prompts see of a conversation.
    shown: Option<Shown>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Shown {
    Transcript,
    Answer,
}

#[async_trait(?Send)]
impl Role for Reasoner {
    fn declared() -> Declared {
        Toolbox::DECLARED
    }

    fn ports(&self) -> Ports {
        let index = if self.paired.is_empty() { Index::Own } else { Index::Paired };
        let Rules { turns, max_calls, .. } = self.rules();
        let ports = Ports {
            sampling: self.sampling,
            has_grammar: self.grammar.is_some(),
            draws: self.n.map(usize::from),
            answers: true,
            paired: self.paired.clone(),
            more_models: self.speakers.values().map(|speaker| speaker.model.clone()).collect(),
            written_by: self.speakers.iter().map(|(name, speaker)| (name.0, speaker.model.clone())).collect(),
            has_main_output: true,
            earlier_turns: turns.saturating_add(max_calls).clamp(1, 2 * MOST_TURNS) - 1,
            ..Ports::prompting(Some(&self.model)).showing(self.templates())
        }
        .input("hints", Input::from(Kind::Rubrics).optional().single())
        .output("samples", Kind::Samples, index);
        let ports = self.speakers.keys().fold(ports, |ports, name| ports.output(name.0, Kind::Samples, index));
        if self.tools.has_environment() { ports.output("reward", Kind::Scores, index) } else { ports }
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let templates = self.templates().flat_map(|template| template.unknown_variables(&[]));
        let least_turns = self.speakers.len() + 1;
        let rules = [
            (self.hints.is_some() == inputs.contains_key("hints"), "the option and the input `hints` go together"),
            (self.n.is_some() == self.paired.is_empty(), "it needs either `n` or `paired`"),
            (self.hints.is_none() || self.paired.is_empty(), "`hints` can't go with `paired`"),
            (self.hints.is_none() || !self.converses(), "`hints` can't go with `tools` or `speakers`"),
            (self.turns.is_some() != self.speakers.is_empty(), "`speakers` and `turns` go together"),
            (
                self.turns.is_none_or(|turns| (least_turns..=MOST_TURNS).contains(&turns)),
                &format!("`turns` must be from {least_turns}, so that everyone speaks, to {MOST_TURNS}"),
            ),
            (self.max_calls.is_none() || !self.tools.is_empty(), "`max_calls` needs `tools`"),
            (self.rules().max_calls <= MOST_TURNS, &format!("`max_calls` can be at most {MOST_TURNS}")),
            (self.shown.is_none() || self.converses(), "`shown` needs `tools` or `speakers`"),
        ];
        let shown = self.ports().shown;
        let unread = self.paired.iter().filter(|port| !(inputs.contains_key(*port) && shown.contains(port)));
        templates
            .chain(self.hints.iter().flat_map(Hints::problems))
            .chain(self.sampling.problems())
            .chain(self.speakers.values().flat_map(|speaker| speaker.sampling.problems()))
            .chain(self.tools.problems())
            .chain(self.n.and_then(|n| Draw::problem(n.get())))
            .chain(unread.map(|port| {
                format!("`paired` names `{port}`, which must be wired, and read by a template as `inputs.{port}`")
            }))
            .chain(broken(rules))
            .collect()
    }

    fn prepare(&self, _: &[&String]) -> Result<()> {
        self.tools.prepare()
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        self.tools.check_task(task)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let prompt = Prompt { system: self.system.clone(), user: self.prompt.clone(), ..Prompt::default() };
        let draw = Draw { n: self.n.map_or(1, usize::from), sampling: self.sampling, grammar: self.grammar.clone() };
        let mut others = Vec::new();
        let mut samples = match self.hints.as_ref().filter(|_| !firing.episode.held_out) {
            Some(hints) => hints.sample(firing, &prompt, draw).await?,
            None if self.converses() => self.converse(firing, &prompt, draw, &mut others).await?,
            None if !self.paired.is_empty() => {
                let each =
                    self.requests(firing, &prompt)?.into_iter().map(|request| firing.sample(request, draw.clone()));
                try_join_all(each).await?.concat().into()
            }
            None => firing.sample(firing.request(Purpose::Answer, &prompt), draw).await?,
        };
        if let Some(tag) = &self.answer_tag {
            samples = samples.iter().map(|sample| set_answer_apart(sample, tag)).collect();
        }
        if let Some(tokenizer) = firing.tokenizer() {
            let lengths = samples.iter().map(|sample| Ok(tokenizer.token_ends(&sample.thinking)?.len() as f64));
            firing.metrics().mean("thinking_tokens", lengths.collect::<Result<Vec<_>>>()?);
        }
        Ok([Value::Samples(samples)].into_iter().chain(others).collect())
    }
}

impl Reasoner {
    fn templates(&self) -> impl Iterator<Item = &Template> {
        self.prompt.iter().chain(&self.system).chain(self.speakers.values().flat_map(Speaker::templates))
    }

    fn converses(&self) -> bool {
        !self.tools.is_empty() || !self.speakers.is_empty()
    }

    fn rules(&self) -> Rules {
        let max_calls = self.max_calls.unwrap_or(if self.tools.is_empty() { 0 } else { 10 });
        Rules { turns: self.turns.unwrap_or(1), max_calls, shows_turns: self.shown != Some(Shown::Answer) }
    }

    /// One for each sample, which is shown its own entry of each paired input.
    fn requests(&self, firing: &Firing, prompt: &Prompt) -> Result<Vec<Request>> {
        let counts: Vec<usize> = self.paired.iter().map(|port| firing.inputs[port].entries()).collect();
        if counts.iter().any(|count| *count != counts[0]) {
            return Err(anyhow!("its paired inputs have {counts:?} entries"));
        }
        let request = |n: usize| {
            let mut request = firing.request(Purpose::Answer, prompt);
            for (port, shown) in request.inputs.iter_mut().filter(|(port, _)| self.paired.contains(port)) {
                *shown = firing.inputs[&*port].shown_for(n).into();
            }
            request
        };
        Ok((0..self.n.map_or_else(|| counts[0], |n| firing.group_size(n.get()))).map(request).collect())
    }

    /// Returns its own samples, and adds the values of its other outputs to `others`.
    async fn converse(
        &self,
        firing: &Firing,
        prompt: &Prompt,
        draw: Draw,
        others: &mut Vec<Value>,
    ) -> Result<Arc<[Sample]>, Failure> {
        let one = async |(number, request): (usize, Request)| {
            let heard = self.speakers.iter().map(|(name, speaker)| speaker.voice(name.0, firing, &request));
            let mut voices = heard.collect::<Result<Vec<_>>>()?;
            let (opening, draw) = (request.messages()?, Draw { n: 1, ..draw.clone() });
            voices.insert(0, Voice { name: "assistant", request, opening, draw, until: None });
            let talk = async |kit: Kit<'_>| Talk::new(firing, self.rules(), number, &voices, kit).run().await;
            self.tools.lend(firing, talk).instrument(info_span!("conversation", rubrium.sample = number as i64)).await
        };
        let all = try_join_all(self.requests(firing, prompt)?.into_iter().enumerate().map(one)).await?;
        let of_speaker = |speaker: usize| Arc::from_iter(all.iter().map(|(samples, _)| samples[speaker].clone()));
        others.extend((1..=self.speakers.len()).map(of_speaker).map(Value::Samples));
        if self.tools.has_environment() {
            others.push(Value::Scores(all.iter().map(|(_, reward)| *reward).collect()));
        }
        let samples: Arc<[Sample]> = of_speaker(0);
        firing.count_endings(&samples);
        let (mut metrics, calls) = (firing.metrics(), || samples.iter().flat_map(Sample::tool_calls));
        metrics.mean("turns", samples.iter().map(|sample| sample.turns.len() as f64));
        if !self.tools.is_empty() {
            metrics.mean("tool_calls", samples.iter().map(|sample| sample.tool_calls().count() as f64));
            metrics.mean("tool_error_share", calls().map(|call| call.failed));
            metrics.mean("malformed_call_share", calls().map(|call| call.name.is_empty()));
        }
        Ok(samples)
    }
}

/// An output that doesn't end in one pair of the tags has no answer.
fn set_answer_apart(sample: &Sample, tag: &str) -> Sample {
    let (opening, closing) = (format!("<{tag}>"), format!("</{tag}>"));
    let parts = sample.text.trim_end().strip_suffix(&closing).and_then(|text| text.split_once(&opening));
    let parts = parts.filter(|(_, answer)| !answer.contains(&opening) && !answer.contains(&closing));
    let (before, answer) = parts.unwrap_or((&sample.text, ""));
    let thinking = format!("{}\n{before}", sample.thinking).trim().to_owned();
    Sample { text: answer.trim().into(), thinking, ..sample.clone() }
}
