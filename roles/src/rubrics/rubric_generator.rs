use std::num::NonZeroUsize;

use anyhow::Result;
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Draw, Failure, Firing, Index, Input, Kind, Origin, Outputs, Ports, Prompt, Purpose, Request, Role, Rubric, Sample,
    Sampling, Template, Tokenizer, Value, broken,
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    arithmetic::fair_shares,
    checks,
    rubrics::proposal::{self, Format},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RubricGenerator {
    model: String,
    n: NonZeroUsize,
    #[serde(default)]
    sampling: Sampling,
    #[serde(default = "default_prompt")]
    prompt: Template,
    /// The checks that it may propose. With none, it writes criteria as sentences.
    #[serde(default)]
    checks: Vec<String>,
    /// Makes it write a well-formed rubric of at most this many criteria, by a grammar.
    constrain_to: Option<NonZeroUsize>,
    /// The lowest and the highest weight.
    #[serde(default = "default_weights")]
    weights: [i8; 2],
    /// Each criterion has one tag from each of these sets.
    #[serde(default)]
    tags: Vec<Vec<String>>,
}

fn default_weights() -> [i8; 2] {
    [-10, 10]
}

fn default_prompt() -> Template {
    Template::new(include_str!("../../../scenarios/prompts/propose.j2")).expect("the built-in prompt compiles")
}

#[async_trait(?Send)]
impl Role for RubricGenerator {
    fn ports(&self) -> Ports {
        Ports {
            sampling: self.sampling,
            has_grammar: self.constrain_to.is_some(),
            draws: Some(self.n.get()),
            ..Ports::prompting(Some(&self.model)).showing([&self.prompt])
        }
        .input("answers", Input::from(Kind::Samples).optional())
        .input("base", Input::from(Kind::Rubrics).optional().single())
        .input("history", Input::from(Kind::Rubrics).optional().single())
        .output("samples", Kind::Samples, Index::Own)
        .output("rubrics", Kind::Rubrics, Index::Own)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let unknown_checks = self.checks.iter().filter_map(|name| Some(checks::find(name).err()?.to_string()));
        let unknown_variables =
            self.prompt.unknown_variables(&["answers", "base", "history", "checks", "weights", "tags"]);
        let is_word = |tag: &String| !tag.is_empty() && tag.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        let rules = [
            (self.weights[0] <= self.weights[1] && self.weights != [0, 0], "`weights` must be [lowest, highest]"),
            (self.tags.iter().all(|set| !set.is_empty() && set.iter().all(is_word)), "`tags` must be lists of words"),
            (self.constrain_to.is_none_or(|most| most.get() <= 100), "`constrain_to` can be at most 100"),
        ];
        unknown_checks
            .chain(unknown_variables)
            .chain(self.sampling.problems())
            .chain(Draw::problem(self.n.get()))
            .chain(broken(rules))
            .collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        if !firing.episode.has_whole_group() && firing.inputs.contains_key("answers") {
            return Ok(vec![Value::Samples([].into()), Value::Rubrics([].into())]);
        }
        let offered = self.checks.iter().map(|name| checks::find(name)).collect::<Result<Vec<_>>>()?;
        let menu = offered
            .iter()
            .map(|check| json!({ "call": check.signature(), "about": check.about, "is_fault": check.is_fault }));
        let prompt = Prompt::new(
            &self.prompt,
            json!({ "checks": menu.collect::<Vec<_>>(), "weights": self.weights, "tags": self.tags }),
        );
        let format = Format { checks: offered, weights: self.weights, tags: &self.tags };

        let (base, history) = (firing.criteria("base"), firing.criteria("history"));
        let showing = |answers| {
            firing.request(Purpose::Propose { answers, base: base.clone(), history: history.clone() }, &prompt)
        };
        let answers: Vec<_> =
            firing.samples("answers").into_iter().flat_map(|answers| answers.iter()).map(Sample::shown).collect();
        let answers: Vec<&str> = answers.iter().map(AsRef::as_ref).collect();
        // With no criteria in use, "none" is never the right proposal.
        let may_be_empty = firing.inputs.contains_key("base") || firing.inputs.contains_key("history");
        let grammar = self.constrain_to.map(|most| format.grammar(most.get(), may_be_empty).into());
        let draw = Draw { n: self.n.get(), sampling: firing.sampling(self.sampling)?, grammar };
        let shown = match firing.tokenizer() {
            Some(tokenizer) => fit(&answers, tokenizer, &draw, &showing)?,
            None => answers.iter().map(|answer| answer.to_string()).collect(),
        };
        let bytes_shown = shown.iter().map(String::len).sum::<usize>();
        firing.metrics().share("shown_share", bytes_shown as f64, answers.concat().len() as f64);

        let samples = firing.sample(showing(shown), draw).await?;
        // A cut-off output may parse by chance, but its last criterion is not what the model meant.
        let parse = |sample: &Sample| match sample.truncated {
            true => proposal::malformed(),
            // Only a writer that is trained has anything to learn from losing its rubric to a slip.
            false if firing.is_trained => format.parse(&sample.text),
            false => format.salvage(&sample.text),
        };
        let rubrics: Vec<Rubric> = samples.iter().map(parse).collect();
        let mut metrics = firing.metrics();
        let is_malformed = |rubric: &Rubric| rubric.origin == Origin::Malformed;
        metrics.mean("malformed_share", rubrics.iter().map(is_malformed));
        metrics.mean("empty_share", rubrics.iter().map(|rubric| !is_malformed(rubric) && rubric.criteria.is_empty()));
        for rubric in rubrics.iter().filter(|_| !firing.is_trained) {
            metrics.share("unread_share", rubric.rejected.len() as f64, rubric.proposed().count() as f64);
        }
        metrics.mean("criteria", rubrics.iter().map(|rubric| rubric.criteria.len() as f64));
        Ok(vec![Value::Samples(samples), Value::Rubrics(rubrics.into())])
    }
}

/// Cuts the answers, the longest first, until the prompt fits its budget or there is nothing left to cut.
fn fit(
    answers: &[&str],
    tokenizer: &dyn Tokenizer,
    draw: &Draw,
    request: &dyn Fn(Vec<String>) -> Request,
) -> Result<Vec<String>> {
    let (context, sampling) = (tokenizer.context_length(), draw.sampling);
    let limit = sampling.prompt_limit().min(context - sampling.output_limit().min(context / 2));
    let ends = answers.iter().map(|answer| tokenizer.token_ends(answer)).collect::<Result<Vec<_>>>()?;
    let lengths: Vec<usize> = ends.iter().map(Vec::len).collect();
    let mut budget = lengths.iter().sum();
    loop {
        let cut = |(n, share): (usize, usize)| match share {
            _ if share == lengths[n] => answers[n].to_owned(),
            0 => String::new(),
            _ => answers[n][..ends[n][share - 1]].to_owned(),
        };
        let shown: Vec<String> = fair_shares(&lengths, budget).into_iter().enumerate().map(cut).collect();
        let length = tokenizer.prompt_of(&request(shown.clone()).messages()?, draw)?.len();
        if length <= limit || budget == 0 {
            return Ok(shown);
        }
        budget = budget.saturating_sub(length - limit);
    }
}
