use std::{num::NonZeroUsize, sync::Arc};

use anyhow::anyhow;
use async_trait::async_trait;
use futures::future::try_join_all;
use indexmap::IndexMap;
use rubrium_actors::{
    Draw, Failure, Firing, Index, Input, Kind, Outputs, Ports, Prompt, Purpose, Role, Sample, Sampling, Template,
    Value, broken,
};
use serde::Deserialize;

use crate::generate::hints::Hints;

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
}

#[async_trait(?Send)]
impl Role for Reasoner {
    fn ports(&self) -> Ports {
        Ports {
            sampling: self.sampling,
            draws: self.n.map(usize::from),
            answers: true,
            paired: self.paired.clone(),
            ..Ports::prompting(Some(&self.model)).showing(self.prompt.iter().chain(&self.system))
        }
        .input("hints", Input::from(Kind::Rubrics).optional().single())
        .output("samples", Kind::Samples, if self.paired.is_empty() { Index::Own } else { Index::Paired })
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let templates = self.prompt.iter().chain(&self.system).flat_map(|template| template.unknown_variables(&[]));
        let rules = [
            (self.hints.is_some() == inputs.contains_key("hints"), "the option and the input `hints` go together"),
            (self.n.is_some() == self.paired.is_empty(), "it needs either `n` or `paired`"),
            (self.hints.is_none() || self.paired.is_empty(), "`hints` can't go with `paired`"),
        ];
        let shown = self.ports().shown;
        let unread = self.paired.iter().filter(|port| !(inputs.contains_key(*port) && shown.contains(port)));
        templates
            .chain(self.hints.iter().flat_map(Hints::problems))
            .chain(self.sampling.problems())
            .chain(self.n.and_then(|n| Draw::problem(n.get())))
            .chain(unread.map(|port| {
                format!("`paired` names `{port}`, which must be wired, and read by a template as `inputs.{port}`")
            }))
            .chain(broken(rules))
            .collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let prompt = Prompt { system: self.system.clone(), user: self.prompt.clone(), ..Prompt::default() };
        let draw = Draw { n: self.n.map_or(1, usize::from), sampling: self.sampling, grammar: self.grammar.clone() };
        let mut samples = match self.hints.as_ref().filter(|_| !firing.episode.held_out) {
            Some(hints) => hints.sample(firing, &prompt, draw).await?,
            None if !self.paired.is_empty() => self.sample_paired(firing, &prompt, draw).await?,
            None => firing.sample(firing.request(Purpose::Answer, &prompt), draw).await?,
        };
        if let Some(tag) = &self.answer_tag {
            samples = samples.iter().map(|sample| set_answer_apart(sample, tag)).collect();
        }
        if let Some(tokenizer) = firing.tokenizer() {
            let lengths = samples.iter().map(|sample| Ok(tokenizer.token_ends(&sample.thinking)?.len() as f64));
            firing.metrics().mean("thinking_tokens", lengths.collect::<anyhow::Result<Vec<_>>>()?);
        }
        Ok(vec![Value::Samples(samples)])
    }
}

impl Reasoner {
    async fn sample_paired(&self, firing: &Firing, prompt: &Prompt, draw: Draw) -> Result<Arc<[Sample]>, Failure> {
        let counts: Vec<usize> = self.paired.iter().map(|port| firing.inputs[port].entries()).collect();
        if counts.iter().any(|count| *count != counts[0]) {
            return Err(anyhow!("its paired inputs have {counts:?} entries").into());
        }
        let sample = |n: usize| {
            let mut request = firing.request(Purpose::Answer, prompt);
            for (port, shown) in request.inputs.iter_mut().filter(|(port, _)| self.paired.contains(port)) {
                *shown = firing.inputs[&*port].shown_for(n).into();
            }
            firing.sample(request, draw.clone())
        };
        Ok(try_join_all((0..counts[0]).map(sample)).await?.concat().into())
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
