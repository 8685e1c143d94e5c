//! A judge's own replies, sampled freely beside its verdicts, so that a learner can train it.

use std::{cell::RefCell, sync::Arc};

use futures::future::try_join_all;
use indexmap::IndexMap;
use rubrium_actors::{
    Draw, Failure, Firing, Form, Index, Kind, Outputs, Ports, Request, Sample, Sampling, Value, broken,
};
use serde::Deserialize;

use crate::arithmetic::mean;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replies {
    /// To each question.
    n: usize,
    #[serde(default)]
    sampling: Sampling,
    grammar: Option<Arc<str>>,
}

/// A question that a judge was asked.
pub struct Asked {
    pub request: Request,
    pub form: Form,
    /// For each item, what each level is worth as a reply.
    pub worth: Vec<Vec<f64>>,
}

/// Gathers a firing's questions, each under a key that sorts them the same way in every run.
pub type Questions = RefCell<Vec<((usize, usize), Asked)>>;

impl Asked {
    /// A level is worth 1 less its distance from the item's label.
    pub fn labelled(request: Request, form: &Form, labels: impl IntoIterator<Item = f64>) -> Self {
        let levels = || (0..form.levels.names().len()).map(|level| form.levels.value(level));
        let worth = labels.into_iter().map(|label| levels().map(|value| 1.0 - (value - label).abs()).collect());
        Self { request, form: form.clone(), worth: worth.collect() }
    }
}

impl Replies {
    pub fn ports(&self, ports: Ports) -> Ports {
        Ports { judges: false, sampling: self.sampling, has_grammar: self.grammar.is_some(), ..ports }
            .output("replies", Kind::Samples, Index::Replies)
            .output("readable", Kind::Scores, Index::Replies)
            .output("agreement", Kind::Scores, Index::Replies)
    }

    /// Of a judge's node, which may have no `replies`.
    pub fn problems(replies: Option<&Self>, has_model: bool, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let Some(Self { n, sampling, .. }) = replies else {
            return broken([(!inputs.contains_key("labels"), "`labels` are only for `replies`")]);
        };
        let rules =
            [(has_model, "`replies` need a `model`"), ((2..=64).contains(n), "`replies.n` must be from 2 to 64")];
        [broken(rules), sampling.problems()].concat()
    }

    /// The values of its three outputs. A held-out episode has no use for any.
    pub async fn sample(&self, firing: &Firing, questions: Questions) -> Result<Outputs, Failure> {
        let mut questions = if firing.episode.held_out { Vec::new() } else { questions.into_inner() };
        questions.sort_by_key(|(key, _)| *key);
        // As its verdicts are asked for.
        let sampling = Sampling { thinking: self.sampling.thinking.or(Some(false)), ..self.sampling };
        let sample = |(_, asked): &(_, Asked)| {
            let request = Request { form: Some(asked.form.clone()), ..asked.request.clone() };
            firing.sample(request, Draw { n: self.n, sampling, grammar: self.grammar.clone() })
        };
        let drawn: Vec<Arc<[Sample]>> = try_join_all(questions.iter().map(sample)).await?;
        let (mut replies, mut readable, mut agreement) = (Vec::new(), Vec::new(), Vec::new());
        for (group, ((_, Asked { form, worth, .. }), samples)) in questions.iter().zip(drawn).enumerate() {
            for sample in samples.iter() {
                let said = form.read(&sample.text, "").ok().filter(|_| !sample.truncated);
                let earned = said
                    .iter()
                    .flat_map(|said| &said.values)
                    .zip(worth)
                    .map(|(&value, worth)| worth[form.levels.level(value)]);
                agreement.push(mean(&Vec::from_iter(earned)));
                readable.push(f64::from(said.is_some()));
                replies.push(Sample { group: Some(group), ..sample.clone() });
            }
        }
        firing.metrics().mean("readable_share", readable.iter().copied());
        firing.metrics().mean("agreement", agreement.iter().copied().filter(|share| !share.is_nan()));
        Ok(vec![Value::Samples(replies.into()), Value::Scores(readable.into()), Value::Scores(agreement.into())])
    }
}
